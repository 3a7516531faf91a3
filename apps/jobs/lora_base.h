// Knowing, finding and keeping the base of a LoRA adapter, whose weights a run does not hold. Internal.
#pragma once

#include <widegrad/apps/jobs/hub_cache.h>
#include <widegrad/apps/jobs/model_source.h>
#include <widegrad/core/file.h>

namespace wg::train {

/// A LoRA run's, where it is now. Otherwise `source` is the base, and its weights are read in full, or drawn
/// from `seed` if it has none.
LoraBase base_of(const ModelSource& source, uint64_t seed = 0);

/// Where PEFT is to look for it: by its name on the hub, or from the working folder.
std::string peft_name(const LoraBase& base);

/// Keeps a LoRA run's base from being pruned or exported over, through a file in it. Any other base than a
/// checkpoint or an export is left alone. Without keep(), the file goes when the pin does.
class BasePin {
 public:
  BasePin() = default;
  /// Does nothing for a model without LoRA. Refuses a base that is being replaced, or has just been removed.
  explicit BasePin(const ModelSource& source);

  /// For the model's own weights, as of a teacher.
  static BasePin of_weights(const ModelSource& source);

  /// Call it on one rank, once the run has started.
  void keep() const;

 private:
  BasePin(const std::filesystem::path& folder, bool has_to_exist);

  std::filesystem::path path_;
  std::unique_ptr<AtomicFile> unfinished_;  // its hidden file is this pin's own, and protects as well
};

/// The base of a LoRA run that has stored weights. Refuses any other than the one that it was trained on.
ModelSource open_base(const ModelSource& run);

}  // namespace wg::train
