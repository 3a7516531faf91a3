// The optimizer's memory: every weight in flat buckets, and master and moments for this rank's shard of each.
// Internal.
#pragma once

#include <string>
#include <vector>

#include <widegrad/autograd/variable.h>
#include <widegrad/dist/communicator.h>
#include <widegrad/optim/saved_state.h>

namespace wg::optim::detail {

/// The arrays that a rank keeps for the elements it owns are numbered; the moments follow these two.
inline constexpr size_t kWeightKind = 0, kMasterKind = 1, kFirstMomentKind = 2;

class Shards : wg::detail::Scoped {
 public:
  /// Moves `parameters`, which are those of `layout`, into buckets. The arguments must outlive it.
  /// Collective.
  Shards(const dist::Layout& layout, const std::vector<Variable>& parameters,
         dist::Communicator& communicator, const Recipe& recipe, size_t moments);
  ~Shards();

  /// This rank's shard of a bucket. Undefined for a kind that the recipe, or a frozen bucket, does not have.
  const Tensor& shard(size_t bucket, size_t kind) const { return buckets_[bucket].shards[kind]; }
  Master format(size_t bucket) const { return shard(bucket, kMasterKind).defined() ? format_ : Master::none; }

  /// Call after writing a shard of weights: starts the all-gather, for which the bucket's parameters wait
  /// when they are next read.
  void publish(size_t bucket);
  /// Orders the current stream behind every all-gather.
  void wait();

  /// Refuses parameters that someone else has written, replaced, frozen or thawed.
  void require_unchanged() const;
  /// Takes the written and replaced ones in. Collective.
  void adopt();
  /// All that this rank owns, with `kinds` as the names of the kinds.
  std::vector<StatePiece> pieces(const std::vector<std::string>& kinds) const;
  /// Reads all that this rank owns, and gathers the weights. Collective.
  void load(const SavedState& saved);
  /// All ranks' pieces of a parameter, flat and on the CPU. Collective.
  Tensor assemble(size_t parameter, size_t kind);

 private:
  struct WeightBucket {
    Tensor weights;
    std::vector<Tensor> shards;  ///< By kind.
    dist::Work gather;
  };
  /// Where a parameter's weights belong, and their version after the optimizer last wrote them.
  struct Home {
    Tensor weights;
    uint64_t version = 0;
  };

  Tensor piece(size_t parameter, size_t kind) const;
  void move_in(size_t parameter, int root);
  bool at_home(size_t parameter) const;
  bool changed(size_t parameter) const;

  const dist::Layout& layout_;
  const std::vector<Variable>& parameters_;
  dist::Communicator& communicator_;
  Master format_;
  std::vector<WeightBucket> buckets_;
  std::vector<Home> homes_;
};

}  // namespace wg::optim::detail
