// Where gradients live: whole on every rank until the step's last micro-batch, or from stage 2 on in shards
// into which every micro-batch is reduced. Internal.
#pragma once

#include <functional>
#include <memory>

#include <widegrad/dist/rounds.h>
#include <widegrad/optim/setup.h>

namespace wg::optim::detail {

/// It binds the gradients of a Setup's parameters. Its buckets are those that are not frozen.
class GradientStore : wg::detail::Scoped {
 public:
  /// Is shown this rank's shard of a bucket's sum, on the device. The last call before an update has the
  /// whole step's.
  using Measure = std::function<void(size_t bucket, const Tensor& shard)>;

  /// Unbinds the gradients, and forgets those that the optimizer has weighted.
  virtual ~GradientStore();

  virtual void backward(const Variable& loss, const Tensor& seed, bool last) = 0;
  /// Refuses gradients that are not sound, and completes the sums. Those from a plain backward() are
  /// multiplied by seed() first. Collective.
  virtual void finish(const std::function<Tensor()>& seed) = 0;
  /// Where finish() leaves this rank's part of the sum.
  virtual Tensor shard(size_t bucket) const = 0;
  /// Every rank's shard, on the device. Collective.
  virtual Tensor gather(size_t bucket) = 0;
  /// Forgets the gradients, and begins the next step. `finished` says that finish() came before.
  virtual void reset(bool finished) = 0;
  /// A CUDA graph may have taken a step, of which the host saw nothing.
  virtual void after_launch() {}

 protected:
  GradientStore(const Setup& setup, Measure measure);

  /// A parameter's part of the `whole` of its bucket.
  Tensor part(const Tensor& whole, size_t parameter) const;
  /// Makes `whole` the home of a bucket's gradients.
  void bind(size_t bucket, const Tensor& whole);
  /// loss.backward(seed)
  void run_backward(const Variable& loss, const Tensor& seed);
  /// Refuses gradients that are partial, or that a newer optimizer has taken over.
  void require_sound() const;
  void forget_gradients();

  const dist::Layout& layout_;
  const std::vector<Variable>& parameters_;
  dist::Communicator& ranks_;
  Measure measure_;
  bool scaled_;          ///< The seeds carry a loss scale, which no other optimizer's seeds do.
  bool failed_ = false;  ///< A pass of this step threw.
  bool plain_ = false;   ///< The step has a plain backward().

 private:
  /// False once a newer optimizer has taken the parameter over.
  bool is_bound(size_t parameter) const;

  std::vector<Tensor> homes_;  ///< Of each parameter's gradient. Undefined if it is frozen.
  bool leaves_checked_ = false;
};

// `setup` must outlive these.
std::unique_ptr<GradientStore> replicated_gradients(const Setup& setup, GradientStore::Measure measure);
std::unique_ptr<GradientStore> sharded_gradients(const Setup& setup, std::shared_ptr<dist::Rounds> rounds,
                                                 GradientStore::Measure measure);

/// A sharded bucket's reduction is waited for once those after it have this many elements, so it runs beside
/// about one block's backward pass.
int64_t reduction_lag(const dist::Layout& layout);

}  // namespace wg::optim::detail
