// How the shards are updated: each bucket by its rule, with one gradient norm and one verdict for all.
// Internal.
#pragma once

#include <vector>

#include <widegrad/optim/gradients.h>
#include <widegrad/optim/offload.h>
#include <widegrad/optim/shards.h>

namespace wg::optim::detail {

class Updater : wg::detail::Scoped {
 public:
  /// The arguments must outlive it.
  Updater(const Setup& setup, Shards& shards);

  /// A GradientStore::Measure.
  void measure(size_t bucket, const Tensor& grads) const;
  /// Takes the norm of what was measured, decides on the step, updates and publishes. Collective.
  void run(const GradientStore& gradients);
  /// The last step's kernels::Tally of each parameter, summed over the ranks. Collective.
  std::vector<double> parameter_tallies() const;

  // On the device.
  Tensor control, loss_scale, lr;
  Tensor squares;  ///< The sum over all ranks.
  Tensor tally;    ///< Undefined when no update is measured.
  /// With diagnostics, the block of each run of parameters, and the fp64 sum of its squares over all ranks.
  std::vector<std::string> blocks;
  Tensor block_squares;

 private:
  /// The elements of a shard that one launch updates, and their rows of the tables of chunks. Those count
  /// their offsets from `begin`.
  struct Slice {
    int64_t begin, end;
    int64_t first_chunk, end_chunk;

    Tensor of(const Tensor& shard) const { return shard.defined() ? shard.slice(0, begin, end) : shard; }
    Tensor rows(const Tensor& all) const {
      return all.defined() ? all.slice(0, first_chunk, end_chunk) : all;
    }
  };

  /// The operands that change the weights, with the moments if `with_moments`.
  kernels::Update operands(size_t bucket, const Slice& slice, const Tensor& grads, bool with_moments) const;
  void find_block_runs();
  void update_matrices(const std::vector<size_t>& buckets, const GradientStore& gradients,
                       UpdateQueue& queue);

  const Setup& setup_;
  Shards& shards_;
  std::vector<std::vector<Slice>> slices_;  ///< By bucket.
  std::vector<size_t> chunk_owners_;        ///< The parameter of each chunk.
  Tensor chunks_, chunk_squares_, chunk_tallies_;
  std::vector<int64_t> block_ends_;  ///< The chunk at which each run ends.
};

}  // namespace wg::optim::detail
