#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/apps/run/record.h>
#include <widegrad/apps/train/model_facts.h>
#include <widegrad/core/file.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/lazy.h>

namespace wg::train {

Facts model_facts(const nn::ModelSpec& spec, const data::Tokenizer& tokenizer) {
  Facts facts = spec_facts(spec);
  facts[kTokenizerFact] = tokenizer.fingerprint();
  return facts;
}

std::string weights_fingerprint(const std::vector<NamedParameter>& parameters, DType dtype,
                                int64_t stretches) {
  Checksum sum;
  for (const auto& [name, variable] : parameters) {
    const int64_t count = variable.numel(), length = std::min<int64_t>(count, 1024);
    const int64_t parts = std::min(stretches, ceil_div(count, 1024));
    for (int64_t i = 0; i < parts; ++i) {
      const int64_t first = (count - length) * i / std::max<int64_t>(parts - 1, 1);
      const Tensor part = variable.value().view({-1}).slice(0, first, first + length);
      const std::vector<float> values = kernels::cast(kernels::values_of(part), dtype).to_vector();
      sum.add(std::as_bytes(std::span(values)));
    }
  }
  return sum.hex();
}

void detail::note_custom_layers(Facts& facts, const nn::Module& model) {
  const std::optional<nn::ModelSpec> spec = find_spec(facts, "Trainer: model_facts");
  if (!spec || facts.contains(kCustomLayersFact)) return;
  const std::vector<std::string> names = spec->custom_layers(model);
  facts[kCustomLayersFact] = names.empty() ? kNoCustomLayers : fmt::to_string(fmt::join(names, " "));
}

}  // namespace wg::train
