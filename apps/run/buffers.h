// A checkpoint's buffers: the state of a model that is saved but not trained.
#pragma once

#include <optional>

#include <widegrad/core/safetensors.h>
#include <widegrad/dist/communicator.h>
#include <widegrad/nn/module.h>

namespace wg::train {

/// Only the checkpoints of a model with named buffers have this file.
inline constexpr const char* kBuffersFile = "buffers.safetensors";

/// The buffers of one checkpoint, mapped. There may be none.
class SavedBuffers {
 public:
  SavedBuffers() = default;
  /// `present` is what the manifest says, so that a lost file is an error.
  SavedBuffers(const std::filesystem::path& folder, bool present);

  const std::optional<SafetensorsReader>& reader() const { return reader_; }
  /// All of them, in their own dtypes on the CPU.
  std::map<std::string, Tensor> read() const;
  /// Refuses a model whose buffers have other names, shapes or dtypes, floats of any width aside.
  void require_like(const nn::Module& model) const;
  /// Writes them into the model's, in place. Refuses as above, before anything changes.
  void load_into(nn::Module& model) const;

 private:
  std::filesystem::path folder_;
  std::optional<SafetensorsReader> reader_;
};

/// Writes kBuffersFile into `folder`, and returns its checksum.
std::string save_buffers(const std::filesystem::path& folder, const std::vector<nn::NamedBuffer>& buffers);

/// Returns whether any buffer differs between the ranks, and has rank 0 name it. Collective.
bool warn_of_unequal_buffers(const std::vector<nn::NamedBuffer>& buffers, dist::Communicator& communicator);

}  // namespace wg::train
