// This rank's shard of each bucket's weights, master and moments: filling, saving and loading them. Internal.
#pragma once

#include <string>
#include <vector>

#include <widegrad/autograd/variable.h>
#include <widegrad/dist/communicator.h>
#include <widegrad/optim/rule.h>
#include <widegrad/optim/saved_state.h>
#include <widegrad/optim/weights.h>

namespace wg::optim::detail {

/// The arrays that a rank keeps for the elements it owns are numbered; the moments follow these two, and then
/// any scales of those.
inline constexpr size_t kWeightKind = 0, kMasterKind = 1, kFirstMomentKind = 2;

class Shards : wg::detail::Scoped {
 public:
  /// Moves `parameters`, which are those of `layout`, into `weights`. The first three arguments must outlive
  /// it. Collective.
  Shards(const dist::Layout& layout, const std::vector<Variable>& parameters,
         dist::Communicator& communicator, const Recipe& recipe, const std::vector<Rule>& rules, bool offload,
         std::shared_ptr<WeightStore> weights);
  ~Shards();

  /// This rank's shard of a bucket. Undefined for a kind that the recipe, or a frozen bucket, does not have.
  const Tensor& shard(size_t bucket, size_t kind) const { return buckets_[bucket].shards[kind]; }
  Recipe recipe(size_t bucket) const { return recipe_.with_own(layout_.buckets[bucket].dtype); }
  Master format(size_t bucket) const {
    return shard(bucket, kMasterKind).defined() ? recipe(bucket).master : Master::none;
  }

  /// Call after writing a shard of weights: starts any all-gather, for which the bucket's parameters wait
  /// when they are next read.
  void publish(size_t bucket);
  /// Orders the current stream behind every all-gather.
  void wait();

  /// Refuses parameters that someone else has written, replaced, frozen or thawed.
  void require_unchanged() const;
  /// Takes the written and replaced ones in. Collective.
  void adopt();
  /// All that this rank owns of the parameters in `header`, which describes this run.
  std::vector<StatePiece> pieces(const StateHeader& header) const;
  /// Reads those, and publishes the weights. Collective.
  void load(const SavedState& saved, const StateHeader& header);
  /// All ranks' pieces of a parameter, flat and on the CPU. Collective.
  Tensor assemble(size_t parameter, size_t kind);

 private:
  struct WeightBucket {
    Tensor weights;
    std::vector<Tensor> shards;  ///< By kind.
    dist::Work gather;
    size_t first_scale_kind = SIZE_MAX;
  };
  /// Where a parameter's weights belong, and their version after the optimizer last wrote them.
  struct Home {
    Tensor weights;
    uint64_t version = 0;
  };

  /// How many of a parameter's elements one of this kind stands for.
  int64_t span_of(size_t parameter, size_t kind) const;
  Tensor piece(size_t parameter, size_t kind) const;
  void store(size_t parameter, const Tensor& values) const;
  void move_in(size_t parameter, int root);
  bool at_home(size_t parameter) const;
  bool changed(size_t parameter) const;

  const dist::Layout& layout_;
  const std::vector<Variable>& parameters_;
  dist::Communicator& communicator_;
  Recipe recipe_;
  std::shared_ptr<WeightStore> weights_;
  std::vector<WeightBucket> buckets_;
  std::vector<Home> homes_;
};

}  // namespace wg::optim::detail
