// Where weights live: whole on every rank, or at stage 3 in shards from which blocks are gathered. Internal.
#pragma once

#include <memory>

#include <widegrad/dist/rounds.h>

namespace wg::optim::detail {

class WeightStore : wg::detail::Scoped {
 public:
  struct Bucket {
    Tensor whole;  ///< What the parameters are parts of.
    Tensor shard;  ///< This rank's part, which the optimizer writes. It starts as zeros.
  };

  virtual ~WeightStore() = default;

  /// Call it once for each bucket.
  virtual Bucket allocate(size_t bucket) = 0;
  /// Call after writing a shard. The whole may be read once the result has been waited for. Collective.
  virtual dist::Work publish(size_t bucket, const Tensor& whole) = 0;
  virtual bool is_sharded() const = 0;
};

/// The arguments must outlive it.
std::shared_ptr<WeightStore> replicated_weights(const dist::Layout& layout, DType dtype,
                                                dist::Communicator& communicator);

/// It lives for as long as any tensor of its weights. Reading one takes turns in `rounds`.
std::shared_ptr<WeightStore> sharded_weights(const dist::Layout& layout, DType dtype,
                                             std::shared_ptr<dist::Rounds> rounds, bool offload,
                                             bool prefetch);

/// The rounds in which `weights` are gathered. Null unless they are sharded.
dist::Rounds* rounds_of(const Tensor& weights);

/// Gathered blocks that have not been used yet: the next one, and one that a model has put off.
inline constexpr size_t kUnusedBlocks = 2;

}  // namespace wg::optim::detail
