// The host's view of steps that the device has finished: it reads their reports back without waiting, logs
// skipped steps, and warns of a recipe that loses its updates. Internal.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include <widegrad/core/stream.h>
#include <widegrad/optim/optimizer.h>

namespace wg::optim::detail {

/// Whether updates are rounded to 16 bits with nothing to make up for it.
constexpr bool loses_updates(const Recipe& recipe) {
  return recipe.param_dtype != DType::fp32 && recipe.master == Master::none &&
         recipe.rounding == Rounding::nearest;
}

/// Without diagnostics, such a recipe measures one chunk in this many at each step.
inline constexpr int64_t kSampleStride = 8;

/// Pinned memory for one step's report, which is valid once `arrived` is done.
struct Readback {
  Readback(Device device, int64_t blocks);

  Tensor control, tally, block_squares;
  Event arrived;
  bool warming_up = false;  ///< The rate had risen since the step before.
};

class Monitor : public std::enable_shared_from_this<Monitor> {
 public:
  Monitor(const Options& options, Device device, std::vector<std::string> blocks);

  /// Queues copies of what the Updater has on the device, and reviews the steps that have arrived.
  PendingStep read_back(const Tensor& control, const Tensor& tally, const Tensor& block_squares, double lr);
  /// Waits for one step.
  StepReport report(const Readback& readback);

 private:
  void review_arrivals();
  void review(const Readback& readback);

  Recipe recipe_;
  bool diagnostics_;
  int64_t max_skipped_steps_;
  Device device_;
  std::vector<std::string> blocks_;
  std::vector<std::shared_ptr<Readback>> pool_;  ///< One that nothing else holds is free.
  std::deque<std::shared_ptr<Readback>> unreviewed_;
  double last_lr_ = 0;
  UpdateQuality sampled_;
  int64_t sampled_steps_ = 0;
  bool warned_ = false;
};

}  // namespace wg::optim::detail
