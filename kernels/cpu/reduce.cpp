#include <numeric>

#include <widegrad/kernels/cpu/rows.h>
#include <widegrad/kernels/reduce.h>

namespace wg::kernels::cpu {
namespace {

/// Sums each row of x [rows, n]. A long row is cut into slabs, which threads share.
void sum_each_row(const Writer& out, const Reader& x, int64_t rows, int64_t n, float scale) {
  constexpr int64_t kSlab = 64 * kRunLength;
  const int64_t slabs = ceil_div(n, kSlab);
  std::vector<double> totals(rows * slabs);
  parallel_for(rows * slabs, grain_for(std::min(n, kSlab)), [&](int64_t begin, int64_t end) {
    alignas(64) float scratch[kRunLength];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task / slabs, slab = task % slabs, last = std::min(n, (slab + 1) * kSlab);
      for (int64_t first = slab * kSlab; first < last; first += kRunLength) {
        const int64_t count = std::min(kRunLength, last - first);
        totals[task] += simd().sum(x.view(row * n + first, count, scratch), count);
      }
    }
  });
  std::vector<float> sums(rows);
  for (int64_t row = 0; row < rows; ++row) {
    const double* slab = totals.data() + row * slabs;
    sums[row] = static_cast<float>(scale * std::accumulate(slab, slab + slabs, 0.0));
  }
  out.store(0, rows, sums.data());
}

/// Running sums in `Total` down x [outer, n, inner]. load(offset, count, values) and store(offset, count,
/// values) move runs of elements, which span several rows when the rows are short.
template <class Value, class Total, class Load, class Store>
void scan_columns(const Shape& shape, bool reverse, Load load, Store store) {
  const int64_t n = shape[1], inner = shape[2];
  const int64_t tile = std::min(inner, kRunLength), tiles = ceil_div(inner, tile),
                run_rows = kRunLength / tile;
  parallel_for(shape[0] * tiles, grain_for(n * tile), [&](int64_t begin, int64_t end) {
    alignas(64) Value values[kRunLength];
    Total totals[kRunLength];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t column = task % tiles * tile, width = std::min(tile, inner - column);
      std::fill_n(totals, width, 0);
      for (int64_t done = 0; done < n; done += run_rows) {
        const int64_t rows = std::min(run_rows, n - done);
        const int64_t offset = (task / tiles * n + (reverse ? n - done - rows : done)) * inner + column;
        load(offset, rows * width, values);
        for (int64_t step = 0; step < rows; ++step) {
          Value* row = values + (reverse ? rows - 1 - step : step) * width;
          for (int64_t i = 0; i < width; ++i) row[i] = static_cast<Value>(totals[i] += row[i]);
        }
        store(offset, rows * width, values);
      }
    }
  });
}

}  // namespace

void sum(const Sink& out, const Tensor& x, float scale) {
  const int64_t outer = x.size(0), n = x.size(1), inner = x.size(2);
  const Reader reader(x);
  const Writer writer(out);
  if (inner == 1) return sum_each_row(writer, reader, outer, n, scale);

  // Threads share the tiles of columns when there are enough of them, and otherwise each tile's rows.
  const int64_t tile = std::min(inner, 4 * kRunLength), tiles = ceil_div(inner, tile);
  const int64_t grain =
      std::max<int64_t>(grain_for(n * tile), outer * tiles < num_threads() ? outer * tiles : 1);
  parallel_for(outer * tiles, grain, [&](int64_t first_task, int64_t last_task) {
    for (int64_t task = first_task; task < last_task; ++task) {
      const int64_t slice = task / tiles, column = task % tiles * tile,
                    width = std::min(tile, inner - column);
      std::vector<float> sums =
          sum_over_rows(n, width, width, [&](int64_t begin, int64_t end, float* partial) {
            alignas(64) float scratch[4 * kRunLength];
            for (int64_t row = begin; row < end; ++row) {
              simd().add_scaled(partial, reader.view((slice * n + row) * inner + column, width, scratch), 1,
                                width);
            }
          });
      simd().shift_scale(sums.data(), sums.data(), 0, scale, width);
      writer.store(slice * inner + column, width, sums.data());
    }
  });
}

void cumsum(const Sink& out, const Tensor& x, bool reverse) {
  if (is_float(x.dtype())) {
    return scan_columns<float, double>(x.shape(), reverse, std::bind_front(&Reader::load, Reader(x)),
                                       std::bind_front(&Writer::store, Writer(out)));
  }
  const auto* from = x.data<int32_t>();
  auto* to = out.tensor.mutable_data<int32_t>();
  scan_columns<int32_t, uint32_t>(
      x.shape(), reverse,
      [=](int64_t offset, int64_t count, int32_t* values) { std::copy_n(from + offset, count, values); },
      [=](int64_t offset, int64_t count, const int32_t* values) { std::copy_n(values, count, to + offset); });
}

}  // namespace wg::kernels::cpu
