// Which rank works on which matrix, for rules that see whole ones. Internal.
#pragma once

#include <vector>

#include <widegrad/autograd/variable.h>
#include <widegrad/dist/buckets.h>

namespace wg::optim::detail {

struct Matrix {
  size_t bucket;
  int64_t offset;  ///< In the bucket.
  Shape shape;
  int owner = 0;
};

/// The matrices in `buckets`, each with an owner, such that the ranks have about the same work.
std::vector<Matrix> share_matrices(const dist::Layout& layout, const std::vector<Variable>& parameters,
                                   const std::vector<size_t>& buckets);

}  // namespace wg::optim::detail
