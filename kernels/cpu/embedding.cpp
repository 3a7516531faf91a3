#include <cstring>

#include <widegrad/kernels/cpu/rows.h>
#include <widegrad/kernels/embedding.h>

namespace wg::kernels::cpu {

void embedding(const Tensor& y, const Tensor& table, const Tensor& ids, const Tensor& positions) {
  const int64_t width = table.size(1);
  const auto* id = ids.data<int32_t>();
  const Reader tokens(table), places(positions);
  const Writer out(y);
  parallel_for(ids.numel(), grain_for(width), [&](int64_t begin, int64_t end) {
    const Scratch values(width), scratch(width);
    for (int64_t row = begin; row < end; ++row) {
      tokens.load(id[row] * width, width, values);
      if (places)
        simd().add_scaled(values, places.view(row % positions.size(0) * width, width, scratch), 1, width);
      out.store(row * width, width, values);
    }
  });
}

void embedding_backward(const Tensor& dtable, const Tensor& dy, const Tensor& ids) {
  const int64_t width = dtable.size(1);
  scatter_add(dtable.view({1, dtable.size(0), 1, width}), dy.view({1, -1, 1, width}), ids.view({1, -1, 1}));
}

void gather(const Tensor& y, const Tensor& x, const Tensor& index) {
  const kernels::detail::Picks picks = {index.data<int32_t>(), x.size(1), index.size(1), index.size(2)};
  const int64_t row_bytes = x.size(3) * size_of(x.dtype());
  const std::byte* const from = x.bytes();
  std::byte* const to = y.mutable_bytes();
  parallel_for(index.numel(), grain_for(x.size(3)), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      std::memcpy(to + row * row_bytes, from + picks.row(row) * row_bytes, row_bytes);
    }
  });
}

void scatter_add(const Tensor& out, const Tensor& source, const Tensor& index) {
  const kernels::detail::Picks picks = {index.data<int32_t>(), out.size(1), index.size(1), index.size(2)};
  const int64_t width = out.size(3), rows = index.numel();
  std::vector<std::pair<int64_t, int64_t>> uses;  // (id, row)
  uses.reserve(rows);
  for (int64_t row = 0; row < rows; ++row) {
    if (const int64_t id = picks.row(row); id >= 0) uses.emplace_back(id, row);
  }
  std::sort(uses.begin(), uses.end());

  const Reader terms(source);
  const Writer sums(Sink(out, true));
  parallel_for(std::ssize(uses), grain_for(width), [&](int64_t begin, int64_t end) {
    const Scratch total(width), scratch(width);
    for (int64_t first = begin; first < end; ++first) {
      // An id belongs to the thread whose range holds its first use.
      const int64_t id = uses[first].first;
      if (first > 0 && uses[first - 1].first == id) continue;
      terms.load(uses[first].second * width, width, total);
      for (int64_t i = first + 1; i < std::ssize(uses) && uses[i].first == id; ++i) {
        simd().add_scaled(total, terms.view(uses[i].second * width, width, scratch), 1, width);
      }
      sums.store(id * width, width, total);
    }
  });
}

void count_indices(const Tensor& counts, const Tensor& index) {
  auto* const count = counts.mutable_data<int32_t>();
  for (const int32_t id : std::span(index.data<int32_t>(), index.numel())) ++count[id];
}

}  // namespace wg::kernels::cpu
