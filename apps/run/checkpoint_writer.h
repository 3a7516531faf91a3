// Writing a run's checkpoints while it trains, and removing old ones. Internal.
#pragma once

#include <future>

#include <widegrad/apps/run/checkpoints.h>

namespace wg::train {

/// The checkpoints that stay when a new one is whole. So does any that holds someone else's files.
struct Retention {
  int64_t keep = 0;  ///< This many of the newest; 0 for all.
  int64_t sound_step =
      0;  ///< As many again from this step or earlier, for a run whose loss has blown up since.
  std::map<int64_t, double> val_losses = {};  ///< And the best by these.
};

/// A checkpoint appears whole or not at all. Every rank makes the same calls, and all get the same result or
/// the same error. Destroying it waits for what this rank is writing.
class CheckpointWriter : wg::detail::Scoped {
 public:
  struct Save {
    Manifest manifest;
    Retention retention;
    std::vector<nn::NamedBuffer> buffers;  ///< Rank 0's are saved.
    std::function<void()> before_commit;   ///< Rank 0 calls it, on any thread. It may throw.
  };

  CheckpointWriter(std::filesystem::path run, dist::Communicator& communicator)
      : run_(std::move(run)), communicator_(communicator) {}

  /// Clears the way for the steps after `step`: removes what an interrupted save left, and renames the
  /// checkpoints of later steps, which are the damaged ones, to NAME.damaged.
  void roll_back(int64_t step);
  /// Gets the memory of a copy ready on another thread, since its first use takes as long as a save. Not
  /// collective.
  void prepare(const optim::Optimizer& optimizer);
  /// In the `background`, it returns once the state is copied to host memory. Otherwise, and if any rank
  /// lacks room for that copy, it returns once the checkpoint is whole. No other save may be going on.
  void start(Save save, const optim::Optimizer& optimizer, bool background);
  /// Takes a save as far as it has got or, with `wait`, to its end. Returns its step, once, when it is whole.
  std::optional<int64_t> advance(bool wait);
  /// Gives the copy's memory back.
  void release();

 private:
  enum class Stage { idle, writing, committing, whole };

  bool reserve(const optim::Optimizer& optimizer);
  bool copy_state(const optim::Optimizer& optimizer);
  void commit(const std::vector<std::string>& checksums) const;
  bool is_busy(const char* label) const;
  void or_abandon(const std::function<void()>& work);
  std::filesystem::path partial() const;

  std::filesystem::path run_;
  dist::Communicator& communicator_;
  Stage stage_ = Stage::idle;
  Save save_;
  optim::StateCopy copy_;
  // Last, since their threads use the rest.
  std::future<void> preparing_;
  std::future<std::string> work_;
};

}  // namespace wg::train
