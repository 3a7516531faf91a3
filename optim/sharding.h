// What is sharded over the ranks and where it is kept, and the memory that follows from that.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <widegrad/autograd/variable.h>
#include <widegrad/dist/communicator.h>
#include <widegrad/optim/recipe.h>
#include <widegrad/optim/rule.h>

namespace wg::optim {

struct Sharding {
  /// ZeRO's stage: 1 shards masters and moments, 2 gradients too, and 3 weights too.
  int zero = 1;
  /// Keeps what is sharded in pinned host memory. It has no effect on the CPU.
  bool offload = false;

  bool operator==(const Sharding&) const = default;
  void validate() const;
};

/// An optimizer's memory on one rank.
struct Footprint {
  StateBytes device, host;  ///< Between steps. Exact.
  /// The most that it takes on the device besides: gathered weights, gradients that are being reduced, copies
  /// of offloaded state, and whole matrices.
  int64_t buffers = 0;
};

/// Of `rules`, which the layout's buckets number, only the moments and the matrices' dtype matter. The device
/// need not exist.
Footprint footprint(const dist::Layout& layout, const Recipe& recipe, const std::vector<Rule>& rules,
                    Sharding sharding, Device device);

/// Stage 3 with no optimizer, for a model that is only run: converts the parameters to `dtype`, and leaves
/// each rank a shard of rank 0's values. Collective.
void shard_weights(const std::vector<NamedParameter>& parameters, DType dtype,
                   const std::shared_ptr<dist::Communicator>& communicator, bool offload = false);

/// Calls `work`, in which ranks may read weights and run forward passes as each likes, or not at all. If
/// `parameters` are sharded over `communicator`, each rank then lends its shards until all have finished,
/// even if `work` threw. Collective.
void with_weights(const std::vector<NamedParameter>& parameters, const dist::Communicator& communicator,
                  const std::function<void()>& work);

}  // namespace wg::optim
