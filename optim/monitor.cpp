#include <algorithm>
#include <utility>

#include <widegrad/core/log.h>
#include <widegrad/optim/monitor.h>

namespace wg::optim {

UpdateQuality& UpdateQuality::operator+=(const UpdateQuality& other) {
  sums = {sums.updates + other.sums.updates, sums.lost + other.sums.lost, sums.intended + other.sums.intended,
          sums.applied + other.sums.applied};
  return *this;
}

bool PendingStep::ready() const { return readback_->arrived.done(); }
StepReport PendingStep::get() const { return monitor_->report(*readback_); }

namespace detail {
namespace {

/// Enough for a loop that reads each report a step or two late never to allocate.
constexpr int kReadyReadbacks = 4;

const kernels::Control& control_in(const Readback& readback) {
  return *reinterpret_cast<const kernels::Control*>(readback.control.bytes());
}

UpdateQuality quality_in(const Readback& readback) {
  if (control_in(readback).skipped_in_row > 0) return {};
  return {*reinterpret_cast<const kernels::Tally<double>*>(readback.tally.bytes())};
}

}  // namespace

Readback::Readback(Device device, int64_t blocks)
    : control(Tensor::pinned({sizeof(kernels::Control)}, DType::uint8, device)),
      tally(Tensor::pinned({kernels::kTallyFields}, DType::fp64, device)),
      block_squares(Tensor::pinned({blocks}, DType::fp64, device)) {}

Monitor::Monitor(const Options& options, Device device, std::vector<std::string> blocks)
    : recipe_(options.recipe),
      diagnostics_(options.diagnostics),
      max_skipped_steps_(options.max_skipped_steps),
      device_(device),
      blocks_(std::move(blocks)) {
  for (int i = 0; i < kReadyReadbacks; ++i)
    pool_.push_back(std::make_shared<Readback>(device, blocks_.size()));
}

PendingStep Monitor::read_back(const Tensor& control, const Tensor& tally, const Tensor& block_squares,
                               double lr) {
  const auto free = std::ranges::find_if(pool_, [](const auto& held) { return held.use_count() == 1; });
  const std::shared_ptr<Readback> readback =
      free != pool_.end() ? *free : pool_.emplace_back(std::make_shared<Readback>(device_, blocks_.size()));
  readback->control.copy_from_async(control);
  if (tally.defined()) readback->tally.copy_from_async(tally);
  if (block_squares.defined()) readback->block_squares.copy_from_async(block_squares);
  readback->arrived.record(Stream::current(device_));
  readback->warming_up = lr > std::exchange(last_lr_, lr);
  unreviewed_.push_back(readback);
  review_arrivals();
  return {shared_from_this(), readback};
}

StepReport Monitor::report(const Readback& readback) {
  if (!readback.arrived.done()) readback.arrived.synchronize();
  review_arrivals();
  const kernels::Control& control = control_in(readback);
  StepReport report = {control.grad_norm, control.skipped_in_row > 0, control.loss_scale, control.steps,
                       diagnostics_ ? std::optional(quality_in(readback)) : std::nullopt};
  const auto* const squares = reinterpret_cast<const double*>(readback.block_squares.bytes());
  for (size_t i = 0; i < blocks_.size(); ++i) report.block_norms[blocks_[i]] += squares[i];
  for (auto& [block, norm] : report.block_norms) norm = std::sqrt(norm) / control.loss_scale;
  return report;
}

void Monitor::review_arrivals() {
  while (!unreviewed_.empty() && unreviewed_.front()->arrived.done()) {
    const std::shared_ptr<Readback> oldest = unreviewed_.front();
    unreviewed_.pop_front();
    review(*oldest);
  }
}

void Monitor::review(const Readback& readback) {
  const kernels::Control& control = control_in(readback);
  if (control.skipped_in_row > 0) {
    const bool scaled = recipe_.loss_scaling == LossScaling::dynamic;
    logging::warning("step {} skipped: the gradient is not finite{}", control.steps + control.skipped_steps,
                     scaled ? fmt::format(" at loss scale {}, which is now halved", control.loss_scale) : "");
    if (control.skipped_in_row < max_skipped_steps_) return;
    throw Diverged(fmt::format(
        "the gradient was not finite in {} steps in a row; lower the learning rate or check the data. "
        "Turn on the option to detect anomalies, and it names the op that fails first",
        control.skipped_in_row));
  }
  // The small rates of a warm-up say nothing about the run.
  if (!loses_updates(recipe_) || warned_ || readback.warming_up) return;
  sampled_ += quality_in(readback);
  warned_ = ++sampled_steps_ >= kSampleStride && sampled_.lost_updates() > 0.5;
  if (!warned_) return;
  logging::warning("{:.0f}% of weight updates are lost to rounding under {}; bf16-master keeps them{}",
                   100 * sampled_.lost_updates(), recipe_,
                   recipe_.moment_dtype == DType::bf16
                       ? ", and bf16-kahan keeps most for 2 more bytes per parameter"
                       : ", and bf16-stochastic does so on average with no master");
}

}  // namespace detail
}  // namespace wg::optim
