#include <algorithm>

#include <widegrad/apps/data/dataset.h>
#include <widegrad/apps/run/buffers.h>
#include <widegrad/core/log.h>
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

bool warn_of_unequal_buffers(const std::vector<nn::NamedBuffer>& buffers, dist::Communicator& communicator) {
  if (buffers.empty() || communicator.size() == 1) return false;
  communicator.synchronize("comparing buffers");
  std::string sums;  // all of one length
  for (const nn::NamedBuffer& buffer : buffers) {
    const Tensor values = kernels::contiguous(buffer.value).to(Device::cpu());
    sums += checksum({values.bytes(), static_cast<size_t>(values.nbytes())});
  }
  const std::vector<std::string> all = communicator.all_gather_text(sums, "comparing buffers");
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    if (communicator.rank() != 0) return true;
    const size_t first =
        (std::ranges::mismatch(sums, all[rank]).in1 - sums.begin()) / (sums.size() / buffers.size());
    logging::warning(
        "the buffer '{}' differs between ranks 0 and {}, so they run different models, and only rank 0's is "
        "saved; give add_to() what it needs, and change it in the module's after_step()",
        buffers[std::min(first, buffers.size() - 1)].name, rank);
    return true;
  }
  return false;
}

}  // namespace wg::train
