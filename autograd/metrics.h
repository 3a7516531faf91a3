// Named values that a loss function, or any layer that it runs, reports beside the loss.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/variable.h>

namespace wg {

/// Reports a scalar on the model's device that is, like the loss, summed over the micro-batch's targets. The
/// trainer adds up the calls, micro-batches and ranks, and divides as it divides the loss. The host never
/// waits. In one of the trainer's hooks the value is recorded as it is. Anywhere else this does nothing, and
/// so it does in a language model, or a Layer called as layer(x), that is not the trained one's.
void log_metric(std::string name, const Variable& value);

namespace detail {

/// Knows variables by their identity, so they have to outlive it.
class VariableSet {
 public:
  VariableSet() = default;
  explicit VariableSet(const std::vector<NamedParameter>& parameters);

  /// False if it was there already.
  bool insert(const Variable& variable);
  bool contains(const Variable& variable) const;

 private:
  std::unordered_set<const VariableState*> members_;
};

/// What log_metric() was given, as an fp32 scalar for each name.
class MetricSums {
 public:
  /// Refuses values that are not on `device`, if that is given. `subject` is as in Reports.
  explicit MetricSums(std::optional<Device> device = {}, const VariableSet* subject = nullptr)
      : device_(device), subject_(subject) {}

  /// Returns work(), and takes in what that logs on this thread.
  template <class F>
  auto collect(const F& work) {
    const ReportScope listening(
        {.metrics = this, .auxiliary_loss = modes().reports.auxiliary_loss, .subject = subject_});
    return work();
  }
  /// Adds the values that a backward pass fills in. Call it after that pass, or when there will be none.
  void settle();
  const std::map<std::string, Tensor>& sums() const { return sums_; }
  /// The names that the subject's own layers have logged, and not the code around them.
  const std::set<std::string>& of_layers() const { return of_layers_; }
  void clear() { sums_.clear(); }

 private:
  friend void wg::log_metric(std::string name, const Variable& value);
  void add(const std::string& name, const Variable& value);

  std::optional<Device> device_;
  const VariableSet* subject_;
  std::map<std::string, Tensor> sums_;
  std::set<std::string> of_layers_;
  std::vector<std::pair<std::string, Variable>> deferred_;
};

}  // namespace detail
}  // namespace wg
