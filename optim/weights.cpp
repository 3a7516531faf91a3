#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>

#include <widegrad/core/lender.h>
#include <widegrad/optim/offload.h>
#include <widegrad/optim/weights.h>

namespace wg::optim::detail {
namespace {

using wg::detail::Loan;

class ReplicatedWeights final : public WeightStore {
 public:
  ReplicatedWeights(const dist::Layout& layout, DType dtype, dist::Communicator& communicator)
      : layout_(layout), dtype_(dtype), communicator_(communicator) {}

  Bucket allocate(size_t bucket) override {
    const dist::Bucket& own = layout_.buckets[bucket];
    const Tensor whole = Tensor::zeros({own.elements}, own.dtype.value_or(dtype_), communicator_.device());
    return {whole, communicator_.shard(whole)};
  }
  dist::Work publish(size_t bucket, const Tensor& whole) override {
    return communicator_.all_gather(whole, fmt::format("weight bucket {}", bucket));
  }
  bool is_sharded() const override { return false; }

 private:
  const dist::Layout& layout_;
  DType dtype_;
  dist::Communicator& communicator_;
};

/// Parameters keep their tensors throughout, and so do views of them and backward functions. Only the memory
/// behind those comes and goes, a block at a time. What lies outside the blocks stays until the ranks settle.
class ShardedWeights final : public WeightStore,
                             public dist::Rounds::Party,
                             public std::enable_shared_from_this<ShardedWeights> {
 public:
  /// Lends one bucket.
  struct BucketLender final : wg::detail::Lender {
    BucketLender(std::shared_ptr<ShardedWeights> owner, size_t number)
        : store(std::move(owner)), bucket(number) {}

    std::byte* data() override {
      const std::lock_guard lock(store->mutex_);  // A CPU kernel may ask from each of its threads.
      const Gathered& gathered = store->gathered_[bucket];
      if (!gathered.arrived) before_op();
      return const_cast<std::byte*>(gathered.whole.bytes());
    }
    void before_op() override { store->use(bucket); }
    void after_op() override { store->release_oldest(store->used_, dist::Rounds::kKeptBlocks); }
    bool takes_back() const override { return true; }

    std::shared_ptr<ShardedWeights> store;
    size_t bucket;
  };

  ShardedWeights(const dist::Layout& layout, DType dtype, std::shared_ptr<dist::Rounds> rounds, bool offload,
                 bool prefetch)
      : buckets_(layout.buckets),
        dtype_(dtype),
        rounds_(std::move(rounds)),
        offload_(offload),
        prefetch_(prefetch),
        blocks_(layout.blocks + 1),
        shards_(buckets_.size()),
        gathered_(buckets_.size()) {
    for (size_t b = buckets_.size(); b-- > 0;) blocks_[buckets_[b].block].push_back(b);
    rounds_->gatherer = this;
  }
  ~ShardedWeights() override { rounds_->gatherer = nullptr; }

  Bucket allocate(size_t bucket) override {
    const dist::Communicator& ranks = rounds_->communicator();
    const int64_t elements = buckets_[bucket].elements;
    shards_[bucket] = make_shard(elements / ranks.size(), buckets_[bucket].dtype.value_or(dtype_),
                                 ranks.device(), offload_);
    return {Loan::tensor(std::make_shared<BucketLender>(shared_from_this(), bucket), {elements},
                         shards_[bucket].dtype(), ranks.device()),
            shards_[bucket]};
  }
  dist::Work publish(size_t /*bucket*/, const Tensor& whole) override {
    Loan::count_write(whole);  // so that a graph from before is refused
    return {};
  }
  bool is_sharded() const override { return true; }
  dist::Rounds& rounds() const { return *rounds_; }

 private:
  struct Gathered {
    Tensor whole;
    HostCopy upload;
    dist::Work gather;
    bool arrived = false;

    void wait() {
      if (arrived) return;
      upload.wait();
      gather.wait();
      arrived = true;
    }
  };

  Gathered start_gather(size_t bucket) const {
    dist::Communicator& ranks = rounds_->communicator();
    Gathered next{Tensor::empty({buckets_[bucket].elements}, shards_[bucket].dtype(), ranks.device())};
    if (shards_[bucket].device() == ranks.device()) {
      ranks.shard(next.whole).copy_from_async(shards_[bucket]);
    } else {
      next.upload = HostCopy(ranks.shard(next.whole), shards_[bucket]);
    }
    const StreamScope behind_upload(next.upload.stream());
    next.gather = ranks.all_gather(next.whole, fmt::format("weight bucket {}", bucket));
    return next;
  }

  /// One block ahead.
  bool is_ready(size_t /*block*/) const override {
    return prefetch_ && std::ranges::count(unused_, newest_) == 0;
  }

  void take_turn(size_t block, bool wanted) override {
    if (blocks_[block].empty() || (block > 0 && !wanted && rounds_->communicator().size() == 1)) return;
    newest_ = block;
    if (gathered_[blocks_[block][0]].whole.defined()) {
      for (const size_t b : blocks_[block]) start_gather(b).wait();  // for the other ranks
      return;
    }
    if (block > 0) release_oldest(unused_, kUnusedBlocks - 1);
    for (const size_t b : blocks_[block]) gathered_[b] = start_gather(b);
    if (block > 0) unused_.push_back(block);
  }

  void use(size_t bucket) {
    const size_t block = buckets_[bucket].block;
    if (!gathered_[bucket].whole.defined()) rounds_->gather(block);
    if (block > 0 && (used_.empty() || used_.back() != block)) {
      std::erase(unused_, block);
      std::erase(used_, block);
      used_.push_back(block);
    }
    rounds_->run_ahead();
    gathered_[bucket].wait();
  }

  void release(size_t block) {
    for (const size_t b : blocks_[block]) {
      gathered_[b].wait();  // The memory goes to other work on the current stream.
      gathered_[b] = {};
    }
  }

  void release_oldest(std::deque<size_t>& blocks, size_t kept) {
    for (; blocks.size() > kept; blocks.pop_front()) release(blocks.front());
  }

  void end_pass() override {
    release_oldest(unused_, 0);
    release_oldest(used_, 0);
  }

  void settled() override {
    end_pass();
    release(0);
  }

  std::vector<dist::Bucket> buckets_;
  DType dtype_;
  std::shared_ptr<dist::Rounds> rounds_;
  bool offload_, prefetch_;
  std::vector<std::vector<size_t>> blocks_;  ///< The buckets of each.
  std::vector<Tensor> shards_;
  std::vector<Gathered> gathered_;
  std::mutex mutex_;
  std::deque<size_t> unused_, used_;  ///< The blocks that are gathered, oldest first.
  size_t newest_ = 0;                 ///< The block whose turn came last.
};

}  // namespace

std::shared_ptr<WeightStore> replicated_weights(const dist::Layout& layout, DType dtype,
                                                dist::Communicator& communicator) {
  return std::make_shared<ReplicatedWeights>(layout, dtype, communicator);
}

std::shared_ptr<WeightStore> sharded_weights(const dist::Layout& layout, DType dtype,
                                             std::shared_ptr<dist::Rounds> rounds, bool offload,
                                             bool prefetch) {
  return std::make_shared<ShardedWeights>(layout, dtype, std::move(rounds), offload, prefetch);
}

dist::Rounds* rounds_of(const Tensor& weights) {
  const auto* const lender = dynamic_cast<ShardedWeights::BucketLender*>(Loan::of(weights).lender);
  return lender != nullptr ? &lender->store->rounds() : nullptr;
}

}  // namespace wg::optim::detail
