// Which rank works on which matrix, for rules that see whole ones. Internal.
#pragma once

#include <vector>

#include <widegrad/autograd/variable.h>
#include <widegrad/dist/buckets.h>
#include <widegrad/optim/rule.h>

namespace wg::optim::detail {

struct Matrix {
  size_t bucket;
  int64_t offset;  ///< In the bucket.
  Shape shape;
};

/// The buckets that have such a rule, last first, in rounds that are updated together. A round has a bucket
/// for each rank, so that all have work. On a GPU it has more, since launches cost more there than memory
/// does.
std::vector<std::vector<size_t>> matrix_rounds(const dist::Layout& layout, const std::vector<Rule>& rules,
                                               Device device);

/// The most elements in a stack of several matrices.
inline int64_t most_stacked(Device device) { return device.is_cuda() ? 1 << 25 : 1 << 20; }

/// A rank's matrices in `buckets`, in stacks that have one shape and one rule. The ranks have about the same
/// work.
std::vector<std::vector<Matrix>> own_stacks(const dist::Layout& layout,
                                            const std::vector<Variable>& parameters,
                                            const std::vector<size_t>& buckets, int rank, Device device);

}  // namespace wg::optim::detail
