#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/cuda/columns.cuh>

namespace wg::kernels::cuda {
namespace {

/// Packs that a thread of the row kernel sums.
constexpr int kSumDepth = 16;

// A block sums one piece of one row, and `out` is [rows, pieces].
__global__ void __launch_bounds__(kThreads)
    sum_rows_kernel(Writer out, Reader x, int64_t n, unsigned pieces, float scale) {
  const int64_t step = int64_t{blockDim.x} * kPack, first = blockIdx.x / pieces * n;
  const int64_t begin = blockIdx.x % pieces * step * kSumDepth, end = std::min(begin + step * kSumDepth, n);
  const Pack sums = sum_packs(x, ceil_div(end - begin, step), [&](int64_t i) {
    const int64_t at = begin + i * step + threadIdx.x * kPack;
    return Place{first + at, end - at};
  });
  const float total = block_sum(total_of(sums));
  if (threadIdx.x == 0) out.put(blockIdx.x, scale * total);
}

/// The sum of this thread's packs of x [matrices, rows, width].
__device__ __forceinline__ Pack sum_down(const Reader& x, const Tiling& tiling, int64_t rows, int64_t width) {
  const int64_t column = tiling.column(), row = tiling.begin() + threadIdx.y;
  const int64_t first = (tiling.matrix() * rows + row) * width + column;
  const int64_t step = blockDim.y * width;
  const int64_t mine = static_cast<unsigned>(tiling.end() - row + blockDim.y - 1) / blockDim.y;
  return sum_packs(x, mine, [&](int64_t i) { return Place{first + i * step, width - column}; });
}

// `out` is [matrices, bands, width]. Asking for few resident blocks leaves registers for the loads in flight.
template <bool kBf16Packs>
__global__ void __launch_bounds__(kThreads, 3)
    sum_columns_kernel(Writer out, Reader x, Tiling tiling, int64_t rows, int64_t width, float scale) {
  const int64_t column = tiling.column();
  const Pack sums = sum_down(x.specialized<kBf16Packs>(), tiling, rows, width);
  store_column_sums(out, tiling.band() * width + column, width - column,
                    make_pack([&](int i) { return scale * sums[i]; }));
}

// Each matrix is one band, and has its own sink.
__global__ void __launch_bounds__(kThreads, 3)
    sum_bands_kernel(Writer first, Writer second, Writer third, Reader x, Tiling tiling, int64_t rows,
                     int64_t width) {
  const Pack sums = sum_down(x, tiling, rows, width);
  Writer out = first;
  if (tiling.matrix() == 1) out = second;
  if (tiling.matrix() == 2) out = third;
  store_column_sums(out, tiling.column(), width - tiling.column(), sums);
}

// A running sum is cut into segments. One pass finds their totals, the running sum of those is each segment's
// start, and a second pass walks each segment from there.

/// Rows that a thread walks, and how many of them it loads at once.
constexpr int kScanDepth = 32, kScanInFlight = 8;

/// int32 elements behind the calls of a Reader and a Writer. They are summed unsigned, which may wrap round.
struct IntegerReader {
  explicit IntegerReader(const Tensor& x) : data(input<int32_t>(x)) {}
  __device__ uint32_t at(int64_t offset) const { return data[offset]; }
  const int32_t* data;
};
struct IntegerWriter {
  explicit IntegerWriter(const Sink& out) : data(output<int32_t>(out.tensor)) {}
  __device__ void put(int64_t offset, uint32_t value) const { data[offset] = static_cast<int32_t>(value); }
  int32_t* data;
};

struct Scan {
  int64_t outer, n, inner, segments;
  bool reverse;
};

// One thread for each of [outer, segments, inner], which is the shape of `ends`, and of `out` for `totals`.
template <class In, class Out>
__global__ void __launch_bounds__(kThreads) cumsum_kernel(Out out, In x, In ends, Scan scan, bool totals) {
  const int64_t at = thread_index(), line = at / scan.inner, matrix = line / scan.segments;
  if (matrix >= scan.outer) return;
  const int64_t begin = (line - matrix * scan.segments) * kScanDepth, rows = scan.n - begin;
  const int64_t row = matrix * scan.n + (scan.reverse ? scan.n - 1 - begin : begin);
  const int64_t first = row * scan.inner + (at - line * scan.inner),
                step = scan.reverse ? -scan.inner : scan.inner;
  auto total = totals || begin == 0 ? 0 : ends.at(at - scan.inner);
#pragma unroll 1
  for (int done = 0; done < kScanDepth && done < rows; done += kScanInFlight) {
    decltype(total) terms[kScanInFlight];
#pragma unroll
    for (int i = 0; i < kScanInFlight; ++i) terms[i] = done + i < rows ? x.at(first + (done + i) * step) : 0;
#pragma unroll
    for (int i = 0; i < kScanInFlight; ++i) {
      total += terms[i];
      if (!totals && done + i < rows) out.put(first + (done + i) * step, total);
    }
  }
  if (totals) out.put(at, total);
}

template <class In, class Out>
void scan_segments(const Sink& out, const Tensor& x, bool reverse) {
  const Scan scan = {x.size(0), x.size(1), x.size(2), ceil_div(x.size(1), kScanDepth), reverse};
  const Shape shape = {scan.outer, scan.segments, scan.inner};
  const Grid grid = linear_grid(x.device(), shape.numel());
  Tensor ends;
  if (scan.segments > 1) {
    const Tensor totals = Tensor::empty(shape, is_float(x.dtype()) ? DType::fp32 : DType::int32, x.device());
    launch("cumsum_totals", cumsum_kernel<In, Out>, grid, Out(totals), In(x), In(Tensor()), scan, true);
    ends = Tensor::empty_like(totals);
    scan_segments<In, Out>(ends, totals, false);
  }
  launch("cumsum", cumsum_kernel<In, Out>, grid, Out(out), In(x), In(ends), scan, false);
}

}  // namespace

// Each pass shortens the summed dimension by a large factor, so the whole is a tree of short fp32 sums.
void sum(const Sink& out, const Tensor& x, float scale) {
  const Device device = x.device();
  const int64_t outer = x.size(0), n = x.size(1), inner = x.size(2);
  const auto pass = [&](int64_t parts, const auto& start) {
    if (parts == 1) return start(out, scale);
    const Tensor partial = Tensor::empty({outer, parts, inner}, DType::fp32, device);
    start(partial, 1.0F);
    sum(out, partial, scale);
  };
  if (inner == 1) {
    const unsigned threads = threads_for(ceil_div(n, 4 * kPack));
    const unsigned pieces = blocks_for(n, int64_t{threads} * kPack * kSumDepth);
    return pass(pieces, [&](const Sink& to, float factor) {
      launch("sum_rows", sum_rows_kernel, {device, blocks_for(outer * pieces, 1), threads}, Writer(to),
             Reader(x), n, pieces, factor);
    });
  }
  const Tiling tiling(device, n, inner, outer);
  pass(tiling.bands(), [&](const Sink& to, float factor) {
    launch("sum_columns", all_bf16_packs(inner, {x}) ? sum_columns_kernel<true> : sum_columns_kernel<false>,
           tiling.grid(), Writer(to), Reader(x), tiling, n, inner, factor);
  });
}

BandSums::BandSums(std::vector<Sink> outs, int64_t bands) : outs_(std::move(outs)) {
  WG_REQUIRE(outs_.size() <= kMostSinks, "BandSums takes at most {} sinks, got {}", kMostSinks, outs_.size());
  const auto given = [](const Sink& out) { return static_cast<bool>(out); };
  const auto any = std::find_if(outs_.begin(), outs_.end(), given);
  if (any == outs_.end() || bands <= 1) return;
  partial_ = Tensor::empty({std::count_if(any, outs_.end(), given), bands, any->tensor.numel()}, DType::fp32,
                           any->tensor.device());
}

Writer BandSums::writer(size_t sink) const {
  if (!outs_.at(sink) || !partial_.defined()) return Writer(outs_[sink]);
  int64_t matrix = 0;
  for (size_t i = 0; i < sink; ++i) matrix += outs_[i] ? 1 : 0;
  return Writer(partial_.select(0, matrix));
}

void BandSums::finish() const {
  if (!partial_.defined()) return;
  std::vector<Sink> outs;
  bool apart = true;  // or their blocks would race
  for (const Sink& out : outs_) {
    if (!out) continue;
    for (const Sink& other : outs) apart = apart && !may_overlap(out.tensor, other.tensor);
    outs.push_back({out.tensor.view({1, -1}), out.accumulate});
  }
  const int64_t matrices = partial_.size(0), bands = partial_.size(1), width = partial_.size(2);
  const Tiling tiling(partial_.device(), bands, width, matrices);
  if (matrices > 1 && apart && tiling.bands() == 1) {
    outs.resize(kMostSinks);
    return launch("sum_bands", sum_bands_kernel, tiling.grid(), Writer(outs[0]), Writer(outs[1]),
                  Writer(outs[2]), Reader(partial_), tiling, bands, width);
  }
  for (int64_t i = 0; i < matrices; ++i) sum(outs[i], partial_.slice(0, i, i + 1), 1);
}

void cumsum(const Sink& out, const Tensor& x, bool reverse) {
  if (is_float(x.dtype())) return scan_segments<Reader, Writer>(out, x, reverse);
  scan_segments<IntegerReader, IntegerWriter>(out, x, reverse);
}

}  // namespace wg::kernels::cuda
