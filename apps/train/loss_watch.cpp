#include <algorithm>
#include <cmath>

#include <widegrad/apps/train/loss_watch.h>

namespace wg::train {
namespace {

/// One batch may be an easy one, so the first loss allows much more than a mean does.
double first_limit(double first) { return first + std::max(std::abs(first), 10.0); }

}  // namespace

/// Where the loss was when it was sound.
double LossWatch::reference() const {
  const double first = first_.value_or(0);
  return lowest_ && *lowest_ <= first_limit(first) ? *lowest_ : first;
}

LossWatch::LossWatch(const Facts& saved) {
  const auto number = [&](const char* key) {
    return saved.contains(key) ? std::optional(Json::parse(saved.at(key), key).as<double>()) : std::nullopt;
  };
  const auto count = [&](const char* key) { return std::llround(number(key).value_or(0)); };
  first_ = number("first");
  lowest_ = number("lowest");
  block_sum_ = number("block_sum").value_or(0);
  latest_ = number("latest").value_or(0);
  block_steps_ = count("block_steps");
  steps_over_ = count("steps_over");
  blown_at_ = count("blown_at");
  sound_step_ = count("sound_step");
}

Facts LossWatch::facts() const {
  const Json::Members values = {
      {"first", first_},       {"lowest", lowest_},           {"block_sum", block_sum_},
      {"latest", latest_},     {"block_steps", block_steps_}, {"steps_over", steps_over_},
      {"blown_at", blown_at_}, {"sound_step", sound_step_}};
  Facts facts;
  for (const auto& [key, value] : values) {
    if (!value.is_null()) facts[key] = value.dump();
  }
  return facts;
}

void LossWatch::add(int64_t step, double loss) {
  constexpr int64_t kBlockSteps = 20;
  if (!std::isfinite(loss)) return;  // its step is skipped, and the optimizer counts those
  if (!first_) first_ = loss;
  double limit = first_limit(*first_);
  if (lowest_) limit = std::min(limit, *lowest_ + 2 * std::abs(*lowest_) + 2);
  latest_ = loss;
  steps_over_ = loss > limit ? steps_over_ + 1 : 0;
  if (steps_over_ == kStepsToBlowUp) blown_at_ = step + 1 - kStepsToBlowUp;
  // A step's loss is that of the weights before it, so the update before that did the harm.
  if (steps_over_ == 1 && sound_step_ == 0) sound_step_ = std::max<int64_t>(step - 2, 0);
  if (steps_over_ == 0 && blown_at_ == 0) sound_step_ = 0;

  block_sum_ += loss;
  if (++block_steps_ < kBlockSteps) return;
  const double mean = block_sum_ / kBlockSteps, lowest = reference();
  if (steps_over_ == 0 && mean <= lowest + 0.1 * std::abs(lowest)) blown_at_ = sound_step_ = 0;
  lowest_ = std::min(lowest_.value_or(mean), mean);
  block_sum_ = 0;
  block_steps_ = 0;
}

std::string LossWatch::describe() const {
  return fmt::format("the loss blew up at step {}, from {:.4g}, and is {:.4g}", blown_at_, reference(),
                     latest_);
}

}  // namespace wg::train
