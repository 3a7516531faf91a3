#include <algorithm>
#include <set>

#include <widegrad/core/safetensors.h>
#include <widegrad/core/text.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/nn/module.h>
#include <widegrad/nn/stored_weight.h>

namespace wg::nn {

namespace {

/// What a file holds of a module.
std::vector<NamedBuffer> saved_tensors(const Module& module) {
  std::vector<NamedBuffer> tensors;
  for (const auto& [name, variable] : module.parameters()) tensors.push_back({name, variable.value()});
  std::ranges::copy(module.buffers(), std::back_inserter(tensors));
  return tensors;
}

}  // namespace

void detail::StoredWeight::require_like(const Tensor& out) const {
  const StoredTensor& stored = file->at(name);
  const std::string path = file->file().path().string();
  if (is_float(out.dtype())) {
    WG_REQUIRE(stored.dtype && (is_float(*stored.dtype) || stored.dtype == DType::fp64),
               "{}: tensor '{}' is {}; weights have to be F32, BF16, F16 or F64, not quantised", path, name,
               excerpt(stored.stored_dtype));
  } else {
    WG_REQUIRE(stored.dtype == out.dtype(), "{}: tensor '{}' is {}, and the model needs {}", path, name,
               excerpt(stored.stored_dtype), out.dtype());
  }
  WG_REQUIRE(stored.shape == out.shape(), "{}: tensor '{}' has shape {}, and the model needs {}", path, name,
             stored.shape, out.shape());
}

void detail::StoredWeight::read_into(const Tensor& out) const {
  kernels::assign(out, [*this](const Tensor& part, int64_t first) { file->read_into(part, name, first); });
}

void save_weights(const Module& module, const std::filesystem::path& file) {
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, tensor] : saved_tensors(module)) tensors[name] = kernels::contiguous(tensor);
  save_safetensors(file, tensors, {{"format", "pt"}});
}

void load_weights(Module& module, const std::filesystem::path& file) {
  const auto reader = std::make_shared<const SafetensorsReader>(file);
  const std::vector<NamedBuffer> tensors = saved_tensors(module);
  for (const auto& [name, tensor] : tensors) detail::StoredWeight{reader, name}.require_like(tensor);
  std::set<std::string_view> names;
  for (const NamedBuffer& each : tensors) names.insert(each.name);
  for (const auto& stored : reader->tensors()) {
    WG_REQUIRE(names.contains(stored.first),
               "{}: the model has no parameter '{}'; is this another model's file?", file.string(),
               excerpt(stored.first));
  }
  for (const auto& [name, tensor] : tensors) detail::StoredWeight{reader, name}.read_into(tensor);
}

}  // namespace wg::nn
