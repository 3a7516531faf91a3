#include <widegrad/apps/jobs/claims.h>
#include <widegrad/core/allocator.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/peft.h>

namespace wg::train {

using nn::Claim;

std::vector<Claim> claims_of(const data::Dataset& examples) {
  if (!examples.layout().fields.contains(data::kDocumentsField)) return {};
  return {Claim::documents};
}

void require_claims(const ModelSource& source, std::vector<Claim> claims, Device device, bool verbose) {
  const nn::Architecture& architecture = source.spec.architecture();
  if (source.lora) claims.push_back(Claim::adapter);
  if (nn::is_built_in(architecture) || claims.empty()) return;
  nn::VerifyOptions options{
      .device = device, .claims = std::move(claims), .with_adapter = source.lora.has_value()};
  if (source.lora) options.sites = nn::select_sites(nn::peft_sites(source.spec), source.lora->config.targets);
  const nn::Verification result = nn::verify(source.spec, options);
  empty_cache(device);
  using enum nn::Verification::Status;
  for (const auto& [claim, status, layer, text] : result.checks) {
    const std::string line = fmt::format("the architecture '{}' fails the check '{}'. {}", architecture.name,
                                         to_string(claim), text);
    WG_REQUIRE(status != failed || claim == Claim::micro_batch, "{}", line);
    if (verbose && status == failed) logging::warning("{}", line);
    if (verbose && status == unchecked)
      logging::warning("the architecture '{}' goes without the check '{}', since {}", architecture.name,
                       to_string(claim), text);
    if (verbose && status == passed && !text.empty()) logging::warning("{}", text);
  }
}

void require_claims(const OpenJob& open, const data::Dataset& examples, std::vector<Claim> claims,
                    const dist::Communicator& communicator) {
  const bool verbose = communicator.rank() == 0;
  const std::vector<Claim> of_rows = claims_of(examples);
  claims.insert(claims.end(), of_rows.begin(), of_rows.end());
  require_claims(open.model, std::move(claims), communicator.device(), verbose);
  for (const ModelSource& companion : open.companions)
    require_claims(companion, of_rows, communicator.device(), verbose);
}

nn::Verification Job::verify() const {
  return nn::verify(OpenJob(*this, OpenJob::Purpose::plan).model.spec, {.device = machine.select()});
}

}  // namespace wg::train
