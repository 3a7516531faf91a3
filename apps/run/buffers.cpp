#include <widegrad/apps/data/dataset.h>
#include <widegrad/apps/run/buffers.h>
#include <widegrad/core/text.h>
#include <widegrad/kernels/copy.h>

namespace wg::train {

SavedBuffers::SavedBuffers(const std::filesystem::path& folder, bool present) : folder_(folder) {
  if (present) reader_.emplace(folder / kBuffersFile);
}

std::map<std::string, Tensor> SavedBuffers::read() const {
  std::map<std::string, Tensor> values;
  if (!reader_) return values;
  for (const auto& stored : reader_->tensors()) values[stored.first] = reader_->read(stored.first);
  return values;
}

void SavedBuffers::require_like(const nn::Module& model) const {
  data::Fingerprint saved, own;
  if (reader_) {
    for (const auto& [name, stored] : reader_->tensors())
      saved[name] = fmt::format("{}{}", stored.dtype ? fmt::to_string(*stored.dtype) : stored.stored_dtype,
                                stored.shape);
  }
  for (const auto& [name, value] : model.buffers()) {
    // Any float dtype stands for another, since a buffer may follow the dtype that the model is built in.
    const std::optional<DType> stored =
        saved.contains(name) && reader_ ? reader_->at(name).dtype : std::nullopt;
    const bool converts = stored && is_float(*stored) && is_float(value.dtype());
    own[name] = fmt::format("{}{}", converts ? *stored : value.dtype(), value.shape());
  }
  const std::string change = data::difference(saved, own);
  WG_REQUIRE(change.empty(), "{}: was saved by a model with other buffers: {}", shown_path(folder_),
             printable(change));
}

void SavedBuffers::load_into(nn::Module& model) const {
  require_like(model);
  const std::map<std::string, Tensor> values = read();
  for (const auto& [name, value] : model.buffers())
    kernels::copy_into(value, values.at(name).to(value.device()));
}

std::string save_buffers(const std::filesystem::path& folder, const std::vector<nn::NamedBuffer>& buffers) {
  std::map<std::string, Tensor> values;
  for (const auto& [name, value] : buffers) values[name] = kernels::contiguous(value);
  return save_safetensors(folder / kBuffersFile, values);
}

}  // namespace wg::train
