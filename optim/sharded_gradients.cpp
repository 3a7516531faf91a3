// Stages 2 and 3. A bucket has memory from a backward pass's first write to it until its reduction has been
// added to this rank's shard, all in the grad dtype.
#include <algorithm>
#include <deque>
#include <utility>

#include <widegrad/autograd/leaves.h>
#include <widegrad/core/lender.h>
#include <widegrad/core/log.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/optim/gradients.h>
#include <widegrad/optim/offload.h>

namespace wg::optim::detail {
namespace {

using wg::detail::Loan;

struct GradientLender final : wg::detail::Lender {
  GradientLender(const dist::Bucket& bucket, Device home)
      : elements(bucket.elements), dtype(bucket.grad_dtype), device(home) {}

  void before_op() override {
    if (memory.defined()) return;
    WG_REQUIRE(
        in_pass,
        "optimizer: from stage 2 on, a gradient exists only within its own optimizer's backward(); call "
        "that in place of a plain backward(), and read gradients in a hook");
    memory = Tensor::empty({elements}, dtype, device);
  }
  std::byte* data() override {
    before_op();
    return const_cast<std::byte*>(memory.bytes());
  }

  int64_t elements;
  DType dtype;
  Device device;
  Tensor memory;
  bool in_pass = false;
};

class ShardedGradients final : public GradientStore, public dist::Rounds::Party {
 public:
  ShardedGradients(const Setup& setup, std::shared_ptr<dist::Rounds> rounds, Measure measure)
      : GradientStore(setup, std::move(measure)),
        rounds_(std::move(rounds)),
        lag_(setup.options.overlap ? reduction_lag(layout_) : 0),
        buckets_(layout_.buckets.size()) {
    for (size_t b = 0; b < buckets_.size(); ++b) {
      const dist::Bucket& bucket = layout_.buckets[b];
      if (bucket.frozen) continue;
      buckets_[b].shard = make_shard(layout_.shard_elements(b), bucket.grad_dtype, ranks_.device(),
                                     setup.options.sharding.offload);
      buckets_[b].lender = std::make_shared<GradientLender>(bucket, ranks_.device());
      last_ = b;
    }
    // Only now, so that running out of memory leaves nothing bound.
    for (size_t b = 0; b < buckets_.size(); ++b) {
      const dist::Bucket& bucket = layout_.buckets[b];
      if (!bucket.frozen)
        bind(b, Loan::tensor(buckets_[b].lender, {bucket.elements}, bucket.grad_dtype, ranks_.device()));
    }
    rounds_->reducer = this;
  }

  ~ShardedGradients() override { rounds_->reducer = nullptr; }

  void backward(const Variable& loss, const Tensor& seed, bool /*last*/) override {
    require_sound();
    run_pass(loss, seed);
    rounds_->close();
    // Gradients that were complete only after their turn.
    if (std::ranges::any_of(buckets_, &GradBucket::holds_gradients)) {
      rounds_->open();
      rounds_->close();
    }
    if (rounds_->gatherer != nullptr) rounds_->gatherer->end_pass();
    if (rounds_->count() > ++passes_ && !std::exchange(warned_of_rounds_, true)) {
      logging::warning(
          "a micro-batch needed its collectives more than once, which is slow; sharding works best with one "
          "forward pass that runs the blocks in the order in which they were made");
    }
  }

  void finish(const std::function<Tensor()>& /*seed*/) override {
    require_sound();
    // The first round overwrites the last step's sums.
    if (rounds_->count() == 0 && !buckets_[last_].summed) rounds_->open();
    rounds_->settle(dist::Rounds::Reason::step);
    // Otherwise each launch would add to the sums of the one before.
    WG_REQUIRE(
        first_round_in_graph_ == Stream::current(ranks_.device()).capturing(),
        "optimizer: the step began before the capture of its CUDA graph; capture all of its passes, and "
        "read weights before that inside optim::with_weights()");
  }

  Tensor shard(size_t bucket) const override { return buckets_[bucket].shard; }

  Tensor gather(size_t bucket) override {
    Tensor whole = Tensor::empty({layout_.buckets[bucket].elements}, shard(bucket).dtype(), ranks_.device());
    ranks_.shard(whole).copy_from_async(shard(bucket));
    ranks_.all_gather(whole, fmt::format("whole gradient bucket {}", bucket)).wait();
    return whole;
  }

  void reset(bool finished) override {
    forget_gradients();
    for (GradBucket& bucket : buckets_) {
      if (bucket.lender) bucket.lender->memory = {};
    }
    if (!finished) rounds_->settle(dist::Rounds::Reason::dropped_step);
    complete_shards();
    for (GradBucket& bucket : buckets_) bucket.summed = false;
    passes_ = 0;
  }

  void after_launch() override {
    if (passes_ > 0) return;
    reset(true);
    rounds_->forget();
  }

 private:
  struct GradBucket {
    std::shared_ptr<GradientLender> lender;  ///< Null if it is frozen.
    Tensor shard;
    bool summed = false;    ///< `shard` holds, or is about to hold, terms of this step.
    size_t incomplete = 0;  ///< Gradients that the running pass has yet to report.

    bool holds_gradients() const { return lender && lender->memory.defined(); }
  };

  struct Reduction {
    size_t bucket;
    bool adds;
    Tensor whole;
    dist::Work work;
    Tensor earlier;  ///< A copy of an offloaded shard, to add to.
    HostCopy upload;
  };

  void run_pass(const Variable& loss, const Tensor& seed) {
    WG_REQUIRE(rounds_->reducer == this, "optimizer: backward() cannot be called inside with_weights()");
    // These hooks are the newest, so they run after any of the user's, which may change the gradient.
    std::vector<HookHandle> hooks;
    const auto set_in_pass = [this](bool on) {
      in_pass_ = on;
      for (GradBucket& bucket : buckets_) {
        if (bucket.lender) bucket.lender->in_pass = on;
        bucket.incomplete = 0;
      }
    };
    const wg::detail::ScopeExit ended([&] {
      for (HookHandle& hook : hooks) hook.remove();
      set_in_pass(false);
    });
    set_in_pass(true);
    std::vector<bool> awaited = wg::detail::reached_by(loss, parameters_);
    for (size_t p = 0; p < parameters_.size(); ++p) {
      if (!awaited[p] || layout_.parameters[p].frozen) continue;
      GradBucket& bucket = buckets_[layout_.slots[p].bucket];
      ++bucket.incomplete;
      hooks.push_back(parameters_[p].on_grad([&, p, &incomplete = bucket.incomplete](const Tensor& /*grad*/) {
        if (!awaited[p]) return;  // a pass that another hook started
        awaited[p] = false;
        if (--incomplete == 0) rounds_->run_ahead();
      }));
    }
    rounds_->open();
    run_backward(loss, seed);
  }

  bool is_ready(size_t bucket) const override { return in_pass_ && buckets_[bucket].incomplete == 0; }

  /// What this rank adds to the sum now. A bucket that is not complete waits for a later round.
  Tensor take_gradients(size_t b) {
    GradBucket& bucket = buckets_[b];
    if (!bucket.holds_gradients() || bucket.incomplete > 0)
      return Tensor::zeros({layout_.buckets[b].elements}, bucket.shard.dtype(), ranks_.device());
    for (const size_t p : layout_.buckets[b].parameters) {
      if (!parameters_[p].grad().defined()) kernels::fill(part(bucket.lender->memory, p), 0);
      parameters_[p].zero_grad();
    }
    return std::exchange(bucket.lender->memory, {});
  }

  void take_turn(size_t b, bool /*wanted*/) override {
    GradBucket& bucket = buckets_[b];
    Reduction next{b, bucket.summed, take_gradients(b)};
    next.work = ranks_.reduce_scatter(next.whole, fmt::format("gradient bucket {}", b));
    if (next.adds && bucket.shard.device() != ranks_.device()) {
      next.earlier = Tensor::empty(bucket.shard.shape(), bucket.shard.dtype(), ranks_.device());
      next.upload = HostCopy(next.earlier, bucket.shard);
    }
    if (!std::exchange(bucket.summed, true))
      first_round_in_graph_ = Stream::current(ranks_.device()).capturing();
    reductions_.push_back(std::move(next));
    // A round leaves nothing under way, so the next finds the shards complete.
    b == last_ ? complete_shards() : add_to_shards(lag_);
  }

  void complete_shards() {
    add_to_shards(0);
    wait_for_downloads();
  }

  /// Finishes the reductions that have at least `lag` elements behind them.
  void add_to_shards(int64_t lag) {
    int64_t behind = 0;
    for (const Reduction& reduction : reductions_) behind += reduction.whole.numel();
    for (bool first = true; !reductions_.empty(); reductions_.pop_front()) {
      Reduction& oldest = reductions_.front();
      behind -= oldest.whole.numel();
      if (behind < lag) return;
      if (std::exchange(first, false)) wait_for_downloads();
      oldest.work.wait();
      const Tensor sum = ranks_.shard(oldest.whole), &home = buckets_[oldest.bucket].shard;
      if (home.device() == ranks_.device()) {
        kernels::copy_into({home, oldest.adds}, sum);
        measure_(oldest.bucket, home);
        continue;
      }
      oldest.upload.wait();
      if (oldest.adds) kernels::copy_into({sum, true}, oldest.earlier);
      measure_(oldest.bucket, sum);
      downloads_.emplace_back(home, sum);
    }
  }

  void wait_for_downloads() {
    for (HostCopy& download : downloads_) download.wait();
    downloads_.clear();
  }

  std::shared_ptr<dist::Rounds> rounds_;
  int64_t lag_;
  std::vector<GradBucket> buckets_;
  size_t last_ = 0;  ///< The bucket whose turn ends a round.
  std::deque<Reduction> reductions_;
  std::vector<HostCopy> downloads_;
  int64_t passes_ = 0;  ///< In this step.
  bool in_pass_ = false, first_round_in_graph_ = false, warned_of_rounds_ = false;
};

}  // namespace

std::unique_ptr<GradientStore> sharded_gradients(const Setup& setup, std::shared_ptr<dist::Rounds> rounds,
                                                 GradientStore::Measure measure) {
  return std::make_unique<ShardedGradients>(setup, std::move(rounds), std::move(measure));
}

int64_t reduction_lag(const dist::Layout& layout) {
  int64_t largest = 0;
  for (const dist::Bucket& bucket : layout.buckets) {
    if (!bucket.frozen && (bucket.block > 0 || layout.blocks == 0))
      largest = std::max(largest, bucket.elements);
  }
  return std::max<int64_t>(largest / 2, 1);
}

}  // namespace wg::optim::detail
