// What an optimizer step reports, and the handle that reads it later so that the host can run ahead of a GPU.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <widegrad/kernels/update.h>

namespace wg::optim {

/// Options::max_skipped_steps in a row had a gradient that was not finite.
class Diverged : public Error {
 public:
  using Error::Error;
};

/// How much of the intended updates survived rounding. Values add up over parameters and over steps.
struct UpdateQuality {
  kernels::Tally<double> sums;

  /// The share of the elements that should have changed and did not.
  double lost_updates() const { return sums.updates > 0 ? sums.lost / sums.updates : 0; }
  /// Effective descent quality: the applied update projected on the intended one, over the intended one's
  /// norm. It is 1 when nothing is lost, and on average under stochastic rounding.
  double descent_quality() const { return sums.intended > 0 ? sums.applied / sums.intended : 1; }
  UpdateQuality& operator+=(const UpdateQuality& other);
};

struct ParameterQuality {
  std::string name;
  UpdateQuality quality;
};

/// The same on every rank.
struct StepReport {
  double grad_norm = 0;   ///< Over all ranks, before clipping. Not finite in a skipped step.
  bool skipped = false;   ///< A gradient was not finite, so weights and moments are as they were.
  double loss_scale = 1;  ///< The one that this step's gradients carried.
  int64_t updates = 0;    ///< Steps applied so far.
  std::optional<UpdateQuality> quality;  ///< With Options::diagnostics.
  /// With that too: grad_norm by block, such as "blocks.3". What lies outside the blocks has an empty name.
  std::map<std::string, double> block_norms = {};
};

namespace detail {
class Monitor;
struct Readback;
}  // namespace detail

/// A step that has been queued. It may be dropped unread, or kept for as long as one likes.
class PendingStep {
 public:
  /// Whether get() would return at once. Always true on the CPU.
  bool ready() const;
  /// Waits for this step, but not for later work. Throws Diverged if it is one skipped step too many.
  StepReport get() const;

 private:
  friend class detail::Monitor;
  PendingStep(std::shared_ptr<detail::Monitor> monitor, std::shared_ptr<detail::Readback> readback)
      : monitor_(std::move(monitor)), readback_(std::move(readback)) {}

  std::shared_ptr<detail::Monitor> monitor_;
  std::shared_ptr<detail::Readback> readback_;
};

}  // namespace wg::optim
