// Gradient reduction: gradients live in flat buckets, which are reduce-scattered while backward goes on.
#pragma once

#include <vector>

#include <widegrad/autograd/variable.h>
#include <widegrad/dist/buckets.h>
#include <widegrad/dist/communicator.h>

namespace wg::dist {

/// Every rank reduces every bucket once a step, in the layout's order, whichever parameters it used. So a
/// bucket that completes out of turn waits, and ranks cannot disagree about the order of collectives.
class Reducer : wg::detail::Scoped {
 public:
  /// Binds the gradients of `parameters`, which are those of `layout`. The arguments must outlive it.
  /// `scaled` says that the seeds it gets carry a loss scale, which no other reducer's seeds do.
  Reducer(const Layout& layout, const std::vector<Variable>& parameters, Communicator& communicator,
          bool overlap, bool scaled);
  ~Reducer();

  /// loss.backward(seed). If `last`, buckets are reduced as they complete, and the rest when it ends.
  void backward(const Variable& loss, const Tensor& seed, bool last);

  /// Refuses gradients that are partial, mixed, changed too late or not in the buckets.
  void require_sound_gradients() const;
  /// Whether the step's gradients come from passes that did not go through backward().
  bool has_plain_gradients() const { return source_ == Source::plain; }
  /// Multiplies such gradients by the scalar `seed`, which stands in for the one that they did not get.
  void seed_plain_gradients(const Tensor& seed);

  /// Starts the reductions that have not started.
  void finish();
  /// This rank's shard of a bucket that is not frozen. It holds the sum over the ranks after wait().
  Tensor shard(size_t bucket) const { return communicator_.shard(buckets_[bucket].grads); }
  void wait(size_t bucket);
  /// Waits, and returns the whole of such a bucket with every rank's shard filled in. Collective.
  Tensor gather(size_t bucket);
  /// Forgets the gradients, without clearing any memory, and begins the next step.
  void reset();

 private:
  struct GradBucket {
    Tensor grads;
    size_t incomplete = 0;  ///< Gradients that the last backward pass has yet to report.
    Work reduction;
  };

  /// What the step's gradients come from. It only moves down this list, until they are forgotten.
  enum class Source : uint8_t {
    nothing,
    plain,   ///< Passes outside any reducer.
    seeded,  ///< The backward() of this reducer, or of one that seeds alike.
    mixed,   ///< Both of those.
    stray,   ///< Another reducer's pass, too late or at another scale.
    failed   ///< A backward() that threw.
  };

  void add_source(Source source);
  void require_in_step() const;
  void watch_parameters();
  void on_gradient(size_t parameter);
  void reduce_next();
  Tensor grad_of(size_t parameter) const;
  bool is_bound(size_t parameter) const;

  const Layout& layout_;
  const std::vector<Variable>& parameters_;
  Communicator& communicator_;
  bool overlap_, scaled_;
  std::vector<GradBucket> buckets_;
  std::vector<HookHandle> hooks_;
  /// The parameters whose gradients have gone into a reduction, each with its gradient's version then.
  std::vector<std::pair<size_t, uint64_t>> sent_;

  bool in_last_pass_ = false, leaves_checked_ = false;
  Source source_ = Source::nothing;
  size_t started_ = 0;  ///< Buckets whose reduction has begun.
};

}  // namespace wg::dist
