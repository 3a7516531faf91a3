#include <algorithm>
#include <utility>

#include <fmt/ranges.h>

#include <widegrad/apps/data/mixed_dataset.h>
#include <widegrad/apps/run/together.h>
#include <widegrad/apps/train/step_runner.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/optim/after_step.h>

namespace wg::train {

Share share_of(int64_t examples, const dist::Communicator& communicator) {
  const int64_t each = examples / communicator.size(), extra = examples % communicator.size();
  const auto start = [&](int64_t rank) { return rank * each + std::min(rank, extra); };
  return {start(communicator.rank()), start(communicator.rank() + 1)};
}

StepRunner::StepRunner(nn::Module& model, optim::Optimizer& optimizer, const Objective& objective,
                       const data::Dataset& data, const Options& options, dist::Communicator& communicator,
                       int64_t position, int64_t steps)
    : model_(model),
      optimizer_(optimizer),
      objective_(objective),
      data_(data),
      options_(options),
      communicator_(communicator),
      device_(communicator.device()),
      share_(share_of(options.batch, communicator)),
      first_position_(position),
      steps_(steps),
      weight_(Tensor::empty({}, DType::fp32, device_)),
      loss_sum_(Tensor::empty({}, DType::fp32, device_)),
      subject_(nn::detail::reporting_parameters(model)),
      logged_(device_, &subject_),
      tally_(communicator) {
  model.clear_step_sums();  // of any passes outside a step
  if (share_.size() == 0) return;
  input_.emplace(data, device_, share_.size(), steps, [this](int64_t number) {
    return examples(first_position_ + number * options_.batch + share_.begin, share_.size());
  });
}

std::vector<int64_t> StepRunner::examples(int64_t first, int64_t count) const {
  return data::examples_at(data_, options_.seed, first, count);
}

bool StepRunner::can_read(int64_t ahead) {
  const auto began = Clock::now();
  try {
    for (int64_t number = launched_ + std::ssize(targets_);
         !data_failure_ && number <= launched_ + ahead && number < steps_; ++number) {
      if (input_) input_->wait_for(number);
      targets_.push_back(
          data::count_targets(data_, examples(first_position_ + number * options_.batch, options_.batch)));
    }
  } catch (const std::exception&) {
    data_failure_ = std::current_exception();
  }
  data_wait_ += Clock::now() - began;
  return !data_failure_ || ahead < std::ssize(targets_);
}

void StepRunner::report_unreadable_data() {
  together(communicator_, "reading data", [&] {
    if (data_failure_) std::rethrow_exception(data_failure_);
    return std::string();
  });
}

StepRunner::Queued StepRunner::launch(int64_t step, const std::function<bool()>& stop_wanted) {
  if (!can_read(0)) std::rethrow_exception(data_failure_);
  // The wait for its data is part of a step's time.
  const auto began = Clock::now() - data_wait_;
  const data::Batch batch = input_ ? input_->next() : data::Batch();
  const int64_t targets = targets_.front();
  if (objective_.count) {
    weigh_by_count(batch, targets);
  } else {
    kernels::fill(weight_, targets > 0 ? 1 / static_cast<double>(targets) : 0);
  }

  const double lr = options_.schedule(step);
  // The first step builds plans and warms the allocator, neither of which may happen in a capture.
  const bool replay = options_.cuda_graph && device_.is_cuda() && launched_ > 0;
  optim::PendingStep report = replay ? replay_graph(batch, step, lr) : run_step(batch, step, lr);
  ++launched_;
  targets_.pop_front();
  const std::map<std::string, Tensor> metrics = end_step(targets);
  tally_.start(step, loss_sum_, count_, metrics, (communicator_.size() > 1 && !can_read(1)) || stop_wanted());
  data_wait_ = {};
  return {step, targets, lr, std::move(report), began, Clock::now()};
}

/// Calls the modules' hooks, and returns the step's metrics as this rank's part of their sums.
std::map<std::string, Tensor> StepRunner::end_step(int64_t targets) {
  std::map<std::string, Tensor> sums = logged_.sums();
  of_layers_.insert(logged_.of_layers().begin(), logged_.of_layers().end());
  for (const auto& [name, mean] : optim::after_step(model_, communicator_)) {
    sums[name] = (mean * (float(targets) / float(communicator_.size()))).value();
    of_layers_.insert(name);
  }
  return sums;
}

/// The host does not wait for a GPU, and learns the count with the loss.
void StepRunner::weigh_by_count(const data::Batch& batch, int64_t targets) {
  count_ = share_.size() > 0 ? detail::count_of(objective_, batch) : Tensor::zeros({}, DType::fp32, device_);
  const Variable total = kernels::clone(count_);
  communicator_.all_reduce(total.value().view({1}), "the objective's count").wait();
  kernels::copy_into(weight_, where(gt(total, 0), 1 / total, 0).value());
  if (!count_per_target_.defined()) count_per_target_ = Tensor::empty_like(weight_);
  kernels::copy_into(count_per_target_, (total / float(std::max<int64_t>(targets, 1))).value());
}

void StepRunner::run_micro_batches(const data::Batch& batch, int64_t step) {
  const int64_t rows = share_.size(),
                most = options_.micro_batch > 0 ? std::min(options_.micro_batch, rows) : rows;
  logged_.clear();
  if (rows == 0) kernels::fill(loss_sum_, 0);
  for (int64_t first = 0; first < rows; first += most) {
    const int64_t end = std::min(rows, first + most);
    const RandomScope random({options_.seed, step, share_.begin + first, step_number_});
    const Variable loss = logged_.collect(
        [&] { return detail::sum_of(objective_, batch.slice(first, end), count_per_target_); });
    optimizer_.backward(loss, weight_, end == rows);
    // Only now: a fused loss gets its value from the backward pass.
    kernels::copy_into({loss_sum_, first > 0}, loss.value().view({}));
    logged_.settle();
  }
}

optim::PendingStep StepRunner::run_step(const data::Batch& batch, int64_t step, double lr) {
  run_micro_batches(batch, step);
  if (!options_.on_gradients) return optimizer_.step(lr);
  return optimizer_.step(lr, [&](const optim::Gradients& all) { options_.on_gradients(step, all); });
}

optim::PendingStep StepRunner::replay_graph(const data::Batch& batch, int64_t step, double lr) {
  if (!graph_) step_number_ = Tensor::empty({}, DType::int64, device_);
  kernels::fill(step_number_, static_cast<double>(step));
  optimizer_.begin_step(lr);
  if (!graph_) capture_graph(batch);
  graph_->launch();
  return optimizer_.end_step();
}

/// Each launch of the graph writes the metrics' sums that the capture leaves in `logged_`.
void StepRunner::capture_graph(const data::Batch& batch) {
  const auto logged_names = [&] {
    std::vector<std::string> names;
    for (const auto& metric : logged_.sums()) names.push_back(metric.first);
    return fmt::to_string(fmt::join(names, ", "));
  };
  const std::string before = logged_names();
  graph_.emplace(device_, [&] {
    run_micro_batches(batch, 0);
    optimizer_.enqueue_step();
  });
  WG_REQUIRE(
      logged_names() == before,
      "log_metric: a CUDA graph repeats one step, but the first logged [{}] and the second [{}]; log the "
      "same names in every step, or turn cuda_graph off",
      before, logged_names());
}

StepRunner::Outcome StepRunner::collect(const Queued& queued) {
  Tally::Totals totals = tally_.collect(queued.step);
  const optim::StepReport report = queued.report.get();

  // A GPU works while the host goes on, so there a step lasts from the end of the one before.
  const auto now = Clock::now();
  auto duration = queued.queued - queued.began;
  if (device_.is_cuda()) duration = std::max(duration, now - std::max(queued.began, last_collected_));
  last_collected_ = now;
  const auto tokens = static_cast<double>(options_.batch * data_.layout().target_shape.numel());

  const double count = objective_.count ? totals.count : static_cast<double>(queued.targets);
  WG_REQUIRE(count >= 0, "step {}: the objective's count is {}, and cannot be below 0", queued.step, count);
  StepMetrics metrics{.step = queued.step,
                      .loss = count > 0 ? totals.loss / count : 0,
                      .grad_norm = report.grad_norm,
                      .lr = queued.lr,
                      .tokens_per_s = tokens / std::chrono::duration<double>(duration).count(),
                      .skipped = report.skipped,
                      .named = means_of(totals.metrics, count, of_layers_, double(queued.targets))};
  if (optimizer_.recipe().loss_scaling != optim::LossScaling::none) metrics.loss_scale = report.loss_scale;
  if (report.quality) {
    metrics.lost_updates = report.quality->lost_updates();
    metrics.descent_quality = report.quality->descent_quality();
  }
  for (const auto& [block, norm] : report.block_norms)
    metrics.named[std::string(kBlockNormStart) + (block.empty() ? "other" : block)] = norm;
  return {metrics, count, totals.stop_wanted};
}

}  // namespace wg::train
