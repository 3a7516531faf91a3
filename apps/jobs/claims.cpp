#include <widegrad/apps/jobs/claims.h>
#include <widegrad/core/allocator.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/peft.h>

namespace wg::train {

using nn::Claim;

void require_claims(const ModelSource& source, std::vector<Claim> claims, Device device, bool verbose) {
  const nn::Architecture& architecture = source.spec.architecture();
  if (source.lora) claims.push_back(Claim::adapter);
  if (&architecture == &nn::architectures().front() || claims.empty()) return;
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
    if (verbose && status == passed && !text.empty()) logging::warning("{}", text);
  }
}

void require_claims(const OpenJob& open, const data::Dataset& examples, std::vector<Claim> claims,
                    const dist::Communicator& communicator) {
  const bool packed = examples.layout().fields.contains(data::kDocumentsField),
             verbose = communicator.rank() == 0;
  if (packed) claims.push_back(Claim::documents);
  require_claims(open.model, std::move(claims), communicator.device(), verbose);
  for (const ModelSource& companion : open.companions) {
    if (packed) require_claims({companion.spec}, {Claim::documents}, communicator.device(), verbose);
  }
}

nn::Verification Job::verify() const {
  return nn::verify(OpenJob(*this, OpenJob::Purpose::plan).model.spec, {.device = machine.select()});
}

}  // namespace wg::train
