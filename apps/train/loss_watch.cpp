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
  recent_ = number("recent").value_or(0);
  steps_blown_ = count("steps_blown");
  first_over_ = count("first_over");
  has_blown_ = count("has_blown") != 0;
}

Facts LossWatch::facts() const {
  const Json::Members values = {{"first", first_},
                                {"lowest", lowest_},
                                {"block_sum", block_sum_},
                                {"latest", latest_},
                                {"recent", recent_},
                                {"block_steps", block_steps_},
                                {"steps_blown", steps_blown_},
                                {"first_over", first_over_},
                                {"has_blown", int{has_blown_}}};
  Facts facts;
  for (const auto& [key, value] : values) {
    if (!value.is_null()) facts[key] = value.dump();
  }
  return facts;
}

void LossWatch::add(int64_t step, double loss) {
  constexpr int64_t kBlockSteps = 20;
  if (!std::isfinite(loss)) return;  // its step is skipped, and the optimizer counts those
  if (!first_) first_ = recent_ = loss;
  double limit = first_limit(*first_);
  if (lowest_) limit = std::clamp(*lowest_ + 2 * std::abs(*lowest_) + 2, *first_ + 1, limit);
  latest_ = loss;
  // No single step can carry it over the limit.
  recent_ += 0.1 * (std::min(loss, limit + 2 * std::abs(limit)) - recent_);
  steps_blown_ = recent_ > limit ? steps_blown_ + 1 : 0;
  has_blown_ = has_blown_ || blown_up();
  if (loss > limit && first_over_ == 0) first_over_ = step;

  block_sum_ += loss;
  if (++block_steps_ < kBlockSteps) return;
  const double mean = block_sum_ / kBlockSteps, sound = reference();
  if (!blown_up() && loss <= limit && (!has_blown_ || mean <= sound + 0.1 * std::abs(sound))) {
    first_over_ = 0;
    has_blown_ = false;
  }
  lowest_ = std::min(lowest_.value_or(mean), mean);
  block_sum_ = 0;
  block_steps_ = 0;
}

std::string LossWatch::describe() const {
  return fmt::format("the loss blew up at step {}, from {:.4g}, and is {:.4g}", first_over_, reference(),
                     latest_);
}

}  // namespace wg::train
