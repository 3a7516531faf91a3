#include <algorithm>

#include <widegrad/optim/matrices.h>

namespace wg::optim::detail {
namespace {

/// Goes as that of a product with the Gram matrix.
double matrix_cost(const Matrix& matrix) {
  return double(matrix.shape.numel()) * double(std::min(matrix.shape[0], matrix.shape[1]));
}

}  // namespace

std::vector<Matrix> share_matrices(const dist::Layout& layout, const std::vector<Variable>& parameters,
                                   const std::vector<size_t>& buckets) {
  std::vector<Matrix> matrices;
  for (const size_t b : buckets) {
    for (const size_t p : layout.buckets[b].parameters) {
      const Shape& shape = layout.parameters[p].shape;
      const std::vector<RowPart>& parts = parameters[p].row_parts();
      for (int64_t done = 0, i = 0; done < shape.numel(); ++i) {
        const int64_t rows = parts.empty() ? shape[-2] : parts[i % parts.size()].rows;
        matrices.push_back({b, layout.slots[p].offset + done, {rows, shape[-1]}});
        done += rows * shape[-1];
      }
    }
  }
  // The costliest first, each to the rank that has least so far.
  std::ranges::stable_sort(matrices, std::greater(), matrix_cost);
  std::vector<double> loads(layout.ranks);
  for (Matrix& matrix : matrices) {
    matrix.owner = static_cast<int>(std::ranges::min_element(loads) - loads.begin());
    loads[matrix.owner] += matrix_cost(matrix);
  }
  return matrices;
}

}  // namespace wg::optim::detail
