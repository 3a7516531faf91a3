// Stage 1. Gradients live in whole flat buckets, which are reduce-scattered during the step's last backward
// pass.
//
// Every rank reduces every bucket once a step, in the layout's order, whichever parameters it used. So a
// bucket that completes out of turn waits, and ranks cannot disagree about the order of collectives.
#include <algorithm>
#include <utility>

#include <widegrad/autograd/leaves.h>
#include <widegrad/core/log.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/optim/gradients.h>

namespace wg::optim::detail {
namespace {

class ReplicatedGradients final : public GradientStore {
 public:
  ReplicatedGradients(const Setup& setup, Measure measure)
      : GradientStore(setup, std::move(measure)),
        overlap_(setup.options.overlap),
        buckets_(layout_.buckets.size()) {
    for (size_t b = 0; b < buckets_.size(); ++b) {
      const dist::Bucket& bucket = layout_.buckets[b];
      if (!bucket.frozen)
        buckets_[b].grads = Tensor::zeros({bucket.elements}, bucket.grad_dtype, ranks_.device());
    }
    plain_ = has_gradients();
    // Only now, so that running out of memory leaves nothing bound.
    for (size_t b = 0; b < buckets_.size(); ++b) {
      if (!layout_.buckets[b].frozen) bind(b, buckets_[b].grads);
    }
    watch_parameters();
  }

  ~ReplicatedGradients() override {
    for (HookHandle& hook : hooks_) hook.remove();
    plain_ = plain_ && !weighted_ && !stray_ && started_ == 0;
  }

  void backward(const Variable& loss, const Tensor& seed, bool last) override {
    require_in_step();
    WG_REQUIRE(started_ == 0,
               "optimizer: backward() after the step's last micro-batch; call step() or zero_grad() "
               "first, or pass last = false for every micro-batch but the last");
    if (!has_gradients())
      failed_ = plain_ = stray_ = false;  // Whatever earlier passes left has been cleared.
    weighted_ = true;
    if (last) {
      watch_parameters();  // Anew, so as to run after any hook of the user's, which may change the gradient.
      for (size_t b = 0; b < buckets_.size(); ++b)
        buckets_[b].incomplete = layout_.buckets[b].frozen ? 0 : layout_.buckets[b].parameters.size();
    }
    pass_ = last && overlap_ ? Pass::reducing : Pass::own;
    const wg::detail::ScopeExit ended([this] { pass_ = Pass::none; });
    run_backward(loss, seed);
    while (last && started_ < buckets_.size()) reduce_next();
  }

  void finish(const std::function<Tensor()>& seed) override {
    require_in_step();
    require_sound();
    require_summable();
    if (plain_ && (layout_.ranks > 1 || scaled_)) apply_seed(seed());
    while (started_ < buckets_.size()) reduce_next();
    for (size_t b = 0; b < buckets_.size(); ++b) {
      wait(b);
      if (!layout_.buckets[b].frozen) measure_(b, shard(b));
    }
  }

  Tensor shard(size_t bucket) const override { return ranks_.shard(buckets_[bucket].grads); }

  Tensor gather(size_t bucket) override {
    wait(bucket);
    ranks_.all_gather(buckets_[bucket].grads, fmt::format("whole gradient bucket {}", bucket)).wait();
    return buckets_[bucket].grads;
  }

  void reset(bool /*finished*/) override {
    require_in_step();
    for (size_t b = 0; b < buckets_.size(); ++b) wait(b);
    forget_gradients();
    started_ = 0;
    sent_.clear();
    weighted_ = stray_ = false;
  }

 private:
  struct GradBucket {
    Tensor grads;
    size_t incomplete = 0;  ///< Gradients that the last backward pass has yet to report.
    dist::Work reduction;
  };

  bool has_gradients() const {
    return std::ranges::any_of(parameters_,
                               [](const Variable& p) { return p.requires_grad() && p.grad().defined(); });
  }

  void watch_parameters() {
    for (HookHandle& hook : hooks_) hook.remove();
    hooks_.clear();
    for (size_t p = 0; p < parameters_.size(); ++p) {
      if (layout_.parameters[p].frozen) continue;
      hooks_.push_back(parameters_[p].on_grad([this, p](const Tensor& /*grad*/) { on_gradient(p); }));
    }
  }

  void on_gradient(size_t parameter) {
    using wg::detail::Seeding;
    if (pass_ == Pass::none) {
      const Seeding seeding = wg::detail::last_seeding(parameters_[parameter]);
      const bool seeded_alike = seeding == Seeding::weighted && !scaled_ && started_ == 0;
      (seeding == Seeding::plain ? plain_ : seeded_alike ? weighted_ : stray_) = true;
    }
    if (pass_ != Pass::reducing) return;
    const size_t bucket = layout_.slots[parameter].bucket;
    WG_ENSURE(bucket >= started_, "the gradient of '{}' changed after its reduction began; turn overlap off",
              layout_.parameters[parameter].name);
    --buckets_[bucket].incomplete;
    while (started_ < buckets_.size() && buckets_[started_].incomplete == 0) reduce_next();
  }

  /// The other ranks have gone on to buckets that this one never sent, and its next would be summed with
  /// those.
  void require_in_step() const {
    WG_ENSURE(
        !failed_ || started_ == 0 || ranks_.size() == 1,
        "optimizer: a backward() failed after its reductions began, so the ranks are out of step; end the "
        "process, and resume from the last checkpoint");
  }

  /// Refuses gradients that are weighted in different ways, or that changed too late.
  void require_summable() const {
    WG_REQUIRE(
        !stray_,
        "optimizer: another optimizer's backward() reached these parameters with another loss scale, or "
        "after their last micro-batch; use one optimizer, or call zero_grad() in between");
    WG_REQUIRE(!plain_ || !weighted_,
               "optimizer: this step has gradients from both optimizer.backward() and a plain "
               "backward(), which weigh them differently; use one kind, or call zero_grad()");
    for (const auto& [p, version] : sent_) {
      const Tensor grad = parameters_[p].grad();
      WG_REQUIRE(
          grad.defined() && (ranks_.size() == 1 || grad.version() == version),
          "optimizer: the gradient of '{}' was {} after its reduction began; change it in an on_grad() "
          "hook, or drop the whole step with the optimizer's zero_grad()",
          layout_.parameters[p].name, grad.defined() ? "written" : "cleared");
    }
  }

  /// Multiplies plain gradients by the seed that they did not get.
  void apply_seed(const Tensor& seed) {
    for (const GradBucket& bucket : buckets_) {
      if (bucket.grads.defined())
        kernels::binary_into(bucket.grads, kernels::Binary::multiply, bucket.grads, seed);
    }
    if (scaled_ && !std::exchange(warned_of_plain_, true)) {
      logging::warning(
          "a plain backward() has no loss scale, so small gradients underflow; use optimizer.backward()");
    }
  }

  void reduce_next() {
    const size_t b = started_++;
    if (layout_.buckets[b].frozen) return;
    for (const size_t p : layout_.buckets[b].parameters) {
      // Nothing clears a bucket between steps, so a parameter that no pass reached still has its old
      // gradient.
      if (!parameters_[p].grad().defined()) kernels::fill(part(buckets_[b].grads, p), 0);
    }
    buckets_[b].reduction = ranks_.reduce_scatter(buckets_[b].grads, fmt::format("gradient bucket {}", b));
    for (const size_t p : layout_.buckets[b].parameters) {
      if (const Tensor grad = parameters_[p].grad(); grad.defined()) sent_.emplace_back(p, grad.version());
    }
    if (!overlap_) wait(b);
  }

  void wait(size_t bucket) { std::exchange(buckets_[bucket].reduction, {}).wait(); }

  bool overlap_;
  std::vector<GradBucket> buckets_;
  std::vector<HookHandle> hooks_;
  /// The parameters whose gradients have gone into a reduction, each with its gradient's version then.
  std::vector<std::pair<size_t, uint64_t>> sent_;
  size_t started_ = 0;  ///< Buckets whose reduction has begun.
  /// This optimizer's pass that is running, if any. Buckets leave during one that is `reducing`.
  enum class Pass : uint8_t { none, own, reducing } pass_ = Pass::none;
  bool weighted_ = false;  ///< The step has a pass of this optimizer, or of one that seeds alike.
  bool stray_ = false;     ///< It has another optimizer's pass, too late or at another scale.
  bool warned_of_plain_ = false;
};

}  // namespace

std::unique_ptr<GradientStore> replicated_gradients(const Setup& setup, GradientStore::Measure measure) {
  return std::make_unique<ReplicatedGradients>(setup, std::move(measure));
}

}  // namespace wg::optim::detail
