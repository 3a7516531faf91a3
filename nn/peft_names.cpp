#include <algorithm>

#include <widegrad/autograd/modes.h>
#include <widegrad/core/log.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/nn/hf_layout.h>
#include <widegrad/nn/peft_names.h>

namespace wg::nn {
namespace {

/// None if transformers has no such model.
std::vector<HfTensor> hf_tensors_if_any(const LanguageModel& model, const ModelSpec& spec) {
  const std::optional<HfMapping>& mapping = spec.architecture().hugging_face;
  try {
    if (mapping) return mapping->tensors(model, spec.config());
  } catch (const InputError& error) {
    logging::debug("{}", error.what());
  }
  return {};
}

/// Gives the sites the names and the rows of the tensors that are views of their weights. Changes nothing
/// unless all are plain rows.
void take_hf_sites(detail::PeftNames& names, const Module& model, const std::vector<HfTensor>& tensors) {
  std::vector<LoraSite> sites;
  bool transposed = false;
  for (const LoraSite& own : names.sites) {
    if (own.begin > 0) continue;
    const Tensor weight = model.parameter(own.linear + ".weight").value();
    const auto start = reinterpret_cast<intptr_t>(weight.bytes());
    const int64_t row_bytes = weight.nbytes() / weight.size(0);
    for (const auto& [name, view] : tensors) {
      const int64_t offset = reinterpret_cast<intptr_t>(view.bytes()) - start;
      if (offset < 0 || offset >= weight.nbytes()) continue;
      if (view.rank() != 2 || offset % row_bytes != 0 || !name.ends_with(".weight")) return;
      const Tensor rows = view.is_contiguous() ? view : view.t();
      if (!rows.is_contiguous() || rows.size(1) != weight.size(1)) return;
      transposed = transposed || !view.is_contiguous();
      LoraSite site{name.substr(0, name.rfind('.')), own.linear, "", offset / row_bytes};
      site.end = site.begin + rows.size(0);
      if (rows.size(0) < weight.size(0)) site.part = fmt::format("from_{}", site.begin);
      for (const LoraSite& part : names.sites) {
        if (part.linear == site.linear && part.begin == site.begin && part.end == site.end)
          site.part = part.part;
      }
      sites.push_back(std::move(site));
    }
  }
  names.sites = std::move(sites);
  names.transposed = transposed;
}

}  // namespace

detail::PeftNames::PeftNames(const ModelSpec& spec) {
  // Within the scope tensors have addresses, by which a view is known, and still take no memory.
  const ShapesOnly shapes;
  const RandomScope unseen({});
  const std::unique_ptr<LanguageModel> model = spec.build({.dtype = DType::bf16, .device = Device::cpu()});
  sites = lora_sites(*model);
  const std::vector<HfTensor> tensors = hf_tensors_if_any(*model, spec);
  if (!tensors.empty()) take_hf_sites(*this, *model, tensors);

  for (const NamedParameter& each : model->parameters()) {
    const auto add = [&](const std::string& name) {
      const size_t dot = name.rfind('.');
      if (dot != std::string::npos) wholes.push_back({name.substr(0, dot), name.substr(dot + 1), each.name});
    };
    const auto has_it = [&](const LoraSite& site) { return each.name.starts_with(site.linear + "."); };
    if (std::ranges::any_of(sites, has_it)) continue;
    if (tensors.empty()) add(each.name);
    const Tensor& value = each.variable.value();
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Tensor& view = tensors[i].view;
      if (view.bytes() != value.bytes() || view.shape() != value.shape() || !view.is_contiguous()) continue;
      add(tensors[i].name);
      if (i == 0 && each.variable.is_same(model->head().weight())) add(kHfHead);
    }
  }
}

std::vector<LoraSite> peft_sites(const ModelSpec& spec) { return detail::PeftNames(spec).sites; }

}  // namespace wg::nn
