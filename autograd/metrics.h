// Named values that a loss function, or any layer that it runs, reports beside the loss.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include <widegrad/autograd/variable.h>

namespace wg {

/// Reports a scalar on the model's device that is, like the loss, summed over the micro-batch's targets. The
/// trainer adds up the calls, micro-batches and ranks, and divides by the number of targets. It does nothing
/// outside the trainer's or evaluate()'s call of the loss function, and the host never waits.
void log_metric(std::string name, const Variable& value);

namespace detail {

/// log_metric() does nothing on this thread while the result lives.
ScopeExit pause_metrics();

/// What log_metric() was given, as an fp32 scalar on the device for each name.
class MetricSums {
 public:
  explicit MetricSums(Device device) : device_(device) {}

  /// Returns forward(), and takes in what that logs on this thread.
  Variable collect(const std::function<Variable()>& forward);
  /// Adds the values that a backward pass fills in. Call it after that pass, or when there will be none.
  void settle();
  const std::map<std::string, Tensor>& sums() const { return sums_; }
  void clear() { sums_.clear(); }

 private:
  friend void wg::log_metric(std::string name, const Variable& value);
  void add(const std::string& name, const Variable& value);

  Device device_;
  std::map<std::string, Tensor> sums_;
  std::vector<std::pair<std::string, Variable>> deferred_;
};

}  // namespace detail
}  // namespace wg
