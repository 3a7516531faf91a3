#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/autograd/modes.h>
#include <widegrad/core/log.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/aliasing.h>
#include <widegrad/nn/family_files.h>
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

/// Tensors by where they begin.
using TensorsByAddress = std::multimap<const std::byte*, const HfTensor*>;

/// Those that begin within `whole`, in the order of the list that they are from.
std::vector<const HfTensor*> tensors_within(const TensorsByAddress& tensors, const Tensor& whole) {
  std::vector<const HfTensor*> found;
  const auto end = tensors.lower_bound(whole.bytes() + whole.nbytes());
  for (auto next = tensors.lower_bound(whole.bytes()); next != end; ++next) found.push_back(next->second);
  std::ranges::sort(found);
  return found;
}

/// Gives the sites the names and the rows of the tensors that are views of their weights. Changes nothing
/// unless all are plain rows.
void take_hf_sites(detail::PeftNames& names, const Module& model, const TensorsByAddress& tensors) {
  std::vector<LoraSite> sites;
  std::set<std::string> stacks;
  bool transposed = false;
  std::map<std::tuple<std::string, int64_t, int64_t>, std::string> parts;
  for (const LoraSite& own : names.sites) parts[{own.linear, own.begin, own.end}] = own.part;
  for (const LoraSite& own : names.sites) {
    if (own.begin > 0) continue;
    const Tensor weight = model.parameter(own.linear + ".weight").value();
    if (weight.rank() != 2) {  // a stack keeps its own name, unless it is one tensor there too
      const std::vector<const HfTensor*> there = tensors_within(tensors, weight);
      sites.push_back(own);
      if (there.size() == 1 && kernels::is_same_view(there[0]->view, weight))
        stacks.insert(sites.back().name = there[0]->name);
      continue;
    }
    const int64_t row_bytes = weight.nbytes() / weight.size(0);
    for (const HfTensor* tensor : tensors_within(tensors, weight)) {
      const auto& [name, view] = *tensor;
      const int64_t offset = view.bytes() - weight.bytes();
      if (view.rank() != 2 || offset % row_bytes != 0 || !name.ends_with(".weight")) return;
      const Tensor rows = view.is_contiguous() ? view : view.t();
      if (!rows.is_contiguous() || rows.size(1) != weight.size(1)) return;
      transposed = transposed || !view.is_contiguous();
      LoraSite site{name.substr(0, name.rfind('.')), own.linear, "", offset / row_bytes};
      site.end = site.begin + rows.size(0);
      if (rows.size(0) < weight.size(0)) site.part = fmt::format("from_{}", site.begin);
      if (const auto part = parts.find({site.linear, site.begin, site.end}); part != parts.end())
        site.part = part->second;
      sites.push_back(std::move(site));
    }
  }
  names.sites = std::move(sites);
  names.stacks = std::move(stacks);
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
  TensorsByAddress by_address;
  for (const HfTensor& tensor : tensors) by_address.emplace(tensor.view.bytes(), &tensor);
  if (!tensors.empty()) take_hf_sites(*this, *model, by_address);
  if (const std::optional<HfMapping>& mapping = spec.architecture().hugging_face;
      mapping && spec.config().has(kWrapperKey) && !tensors.empty()) {
    other_modules = fmt::format(R"((.*\.)?({})\..*)", fmt::join(mapping->other_parts, "|"));
    loads_both_ways = mapping->as_stored(tensors[0], spec.config()).at(0).name.starts_with(kWrappedStart);
  }
  std::set<std::string> adaptable;
  for (const LoraSite& site : sites) adaptable.insert(site.linear);

  for (const NamedParameter& each : model->parameters()) {
    const auto add = [&](const std::string& name) {
      const size_t dot = name.rfind('.');
      if (dot != std::string::npos) wholes.push_back({name.substr(0, dot), name.substr(dot + 1), each.name});
    };
    if (adaptable.contains(each.name.substr(0, each.name.rfind('.')))) continue;
    if (tensors.empty()) add(each.name);
    const Tensor& value = each.variable.value();
    for (const HfTensor* tensor : tensors_within(by_address, value)) {
      const Tensor& view = tensor->view;
      if (view.bytes() != value.bytes() || view.shape() != value.shape() || !view.is_contiguous()) continue;
      add(tensor->name);
      if (tensor == tensors.data() && each.variable.is_same(model->head().weight())) add(kHfHead);
    }
  }
  for (const auto& [name, value] : model->buffers()) {
    const std::vector<const HfTensor*> there = tensors_within(by_address, value);
    const bool whole =
        there.size() == 1 && there[0]->view.shape() == value.shape() && there[0]->view.is_contiguous();
    buffer_keys[name] = kPeftKeyStart + (whole ? there[0]->name : name);
  }
}

std::string detail::PeftNames::module_of(const LoraSite& site, const std::vector<LoraSite>& chosen) const {
  if (!stacks.contains(site.name)) return site.name;
  const std::string parent = site.name.substr(0, site.name.rfind('.') + 1);
  std::string module = parent;
  // The first to be wrapped is the innermost.
  for (auto later = std::ranges::find(chosen, site.name, &LoraSite::name) + 1;
       later != chosen.end() && later->name.starts_with(parent); ++later)
    module += "base_layer.";
  return module.substr(0, module.size() - 1);
}

std::string detail::text_model_key(const std::string& key) {
  const std::string start = kPeftKeyStart;
  return key.starts_with(start) ? start + text_model_name(key.substr(start.size())) : key;
}

std::vector<LoraSite> peft_sites(const ModelSpec& spec) { return detail::PeftNames(spec).sites; }

}  // namespace wg::nn
