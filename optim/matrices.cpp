#include <algorithm>

#include <widegrad/optim/matrices.h>

namespace wg::optim::detail {
namespace {

/// Goes as that of a product with the Gram matrix.
double matrix_cost(const Matrix& matrix) {
  return double(matrix.shape.numel()) * double(std::min(matrix.shape[0], matrix.shape[1]));
}

}  // namespace

std::vector<std::vector<size_t>> matrix_rounds(const dist::Layout& layout, const std::vector<Rule>& rules,
                                               Device device) {
  const int64_t least = device.is_cuda() ? layout.ranks * (int64_t{1} << 27) : 0;
  std::vector<std::vector<size_t>> rounds;
  int64_t elements = 0;
  for (size_t b = layout.buckets.size(); b-- > 0;) {
    if (layout.buckets[b].frozen || !rules.at(layout.buckets[b].rule).direction) continue;
    if (rounds.empty() || (std::ssize(rounds.back()) >= layout.ranks && elements >= least)) {
      rounds.emplace_back();
      elements = 0;
    }
    rounds.back().push_back(b);
    elements += layout.buckets[b].elements;
  }
  return rounds;
}

std::vector<std::vector<Matrix>> own_stacks(const dist::Layout& layout,
                                            const std::vector<Variable>& parameters,
                                            const std::vector<size_t>& buckets, int rank, Device device) {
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
  std::vector<std::vector<Matrix>> stacks;
  for (const Matrix& matrix : matrices) {
    const auto least = std::ranges::min_element(loads);
    *least += matrix_cost(matrix);
    if (least - loads.begin() != rank) continue;
    const auto fits = std::find_if(stacks.rbegin(), stacks.rend(), [&](const std::vector<Matrix>& stack) {
      return stack[0].shape == matrix.shape &&
             layout.buckets[stack[0].bucket].rule == layout.buckets[matrix.bucket].rule &&
             (std::ssize(stack) + 1) * matrix.shape.numel() <= most_stacked(device);
    });
    (fits != stacks.rend() ? *fits : stacks.emplace_back()).push_back(matrix);
  }
  return stacks;
}

}  // namespace wg::optim::detail
