// Tells a loss that has blown up, and stayed finite, from one that is noisy. Internal.
#pragma once

#include <algorithm>
#include <optional>

#include <widegrad/apps/run/manifest.h>

namespace wg::train {

/// It is a function of the losses so far, which a checkpoint carries. apps/run/README.md has the rule.
class LossWatch {
 public:
  LossWatch() = default;
  explicit LossWatch(const Facts& saved);
  Facts facts() const;

  void add(int64_t step, double loss);

  /// For how many steps in a row the recent loss has been over the limit.
  int64_t steps_blown() const { return steps_blown_; }
  bool blown_up() const { return steps_blown_ > 0; }
  /// Such as "the loss blew up at step 62, from 1.2, and is 240".
  std::string describe() const;
  /// The last step whose weights came before that, until the loss is back where it was. Otherwise 0. A step's
  /// loss is that of the weights before it, so the update before that did the harm.
  int64_t sound_step() const { return std::max<int64_t>(first_over_ - 2, 0); }

 private:
  double reference() const;

  std::optional<double> first_, lowest_;  // the first loss, and the lowest mean of a block of steps
  double block_sum_ = 0, latest_ = 0, recent_ = 0;
  int64_t block_steps_ = 0, steps_blown_ = 0;
  int64_t first_over_ = 0;  // the step, until the loss is back
  bool has_blown_ = false;  // since then
};

}  // namespace wg::train
