// A step's loss, metrics and votes on their way to the host: summed over the ranks in one collective, and
// then copied. Internal.
#pragma once

#include <array>
#include <set>

#include <widegrad/apps/run/metrics.h>
#include <widegrad/core/stream.h>
#include <widegrad/dist/communicator.h>

namespace wg::train {

/// Each metric's sum over the ranks that have it. Refuses a name that metrics.jsonl cannot hold. Collective,
/// and the host waits. `compute` gives this rank's values; if it throws on any rank, all throw.
NamedValues sum_over_ranks(dist::Communicator& communicator, std::string_view label,
                           const std::function<NamedValues()>& compute);

/// `sums` divided by `count`. Those `of_layers` are divided by `targets`. Over 0 there is no mean.
NamedValues means_of(const NamedValues& sums, double count, const std::set<std::string>& of_layers,
                     double targets);

/// A metric gets a place in the collective once all ranks know its name. Until then its value goes to the
/// host alone, and collect() exchanges it there. So every rank calls start() and collect() in the same order.
class Tally {
 public:
  struct Totals {
    double loss, count;
    NamedValues metrics;
    bool stop_wanted;  ///< By any rank.
  };

  explicit Tally(dist::Communicator& communicator);

  /// Takes this rank's fp32 scalars, on the device. `count` may be undefined. A GPU's host does not wait.
  void start(int64_t step, const Tensor& loss, const Tensor& count,
             const std::map<std::string, Tensor>& metrics, bool stop_wanted);
  /// Waits for a step. Call it before starting the second step after that one.
  Totals collect(int64_t step);

 private:
  struct Transfer {
    Tensor on_device, on_host;
    int64_t known = 0;                   ///< How many of `names_` have a place.
    std::vector<std::string> new_names;  ///< This rank's others, whose values come last.
    dist::Work sum;
    Event filled, copied;
  };

  void resize(Transfer& transfer, int64_t size) const;
  void copy_to_host(Transfer& transfer) const;

  dist::Communicator& communicator_;
  Stream readback_;
  std::array<Transfer, 2> transfers_;
  std::vector<std::string> names_;  // the same on every rank, and only ever added to
};

}  // namespace wg::train
