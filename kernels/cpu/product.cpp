#include <widegrad/kernels/cpu/product.h>

namespace wg::kernels::cpu {
namespace {

constexpr int64_t kFewRows = 4;
/// Up to here, as in a batch of texts being generated, waiting for b would take as long as using it.
constexpr int64_t kSomeRows = 128;

/// Widens run `index` of `count`, which lie `stride` elements apart. The processor does not fetch short runs
/// with gaps between them ahead of time, and a head's keys and values are such.
void widen_run(const Simd& v, float* run, const Matrix& x, int64_t stride, int64_t length, int64_t index,
               int64_t count) {
  constexpr int64_t kAhead = 12, kLine = 64, kShortBytes = 1024;
  const int64_t size = size_of(x.dtype);
  if (stride > length && length * size <= kShortBytes && index + kAhead < count) {
    for (int64_t at = 0; at < length * size; at += kLine)
      __builtin_prefetch(x.data + (index + kAhead) * stride * size + at);
  }
  v.widen(run, x.data + index * stride * size, x.dtype, length);
}

/// With a few rows, as in generation, reading b once is the whole cost, and packing it would double that.
void multiply_few_rows(const Product& p) {
  const Simd& v = simd();
  const Scratch a(p.m * p.k), line(std::max(p.n, p.k));
  for (int64_t i = 0; i < p.m; ++i) {
    if (!p.accumulate) std::fill_n(p.c + i * p.c_stride, p.n, 0.0F);
    const int64_t run = p.a.column_stride == 1 ? p.k : 1;
    for (int64_t l = 0; l < p.k; l += run) v.widen(a + i * p.k + l, p.a.from(i, l).data, p.a.dtype, run);
  }
  if (p.b.row_stride == 1) {
    for (int64_t j = 0; j < p.n; ++j) {
      widen_run(v, line, p.b, p.b.column_stride, p.k, j, p.n);
      for (int64_t i = 0; i < p.m; ++i) p.c[i * p.c_stride + j] += v.dot(a + i * p.k, line, p.k);
    }
  } else {
    for (int64_t l = 0; l < p.k; ++l) {
      widen_run(v, line, p.b, p.b.row_stride, p.n, l, p.k);
      for (int64_t i = 0; i < p.m; ++i) v.add_scaled(p.c + i * p.c_stride, line, a[i * p.k + l], p.n);
    }
  }
  if (p.out.data != nullptr) v.deliver(p.out, p.c, p.c_stride, p.m, p.n);
}

/// The block of b that multiply() packs after the one at row `l` and column `j`.
Upcoming block_after(const Product& p, int64_t l, int64_t j, int64_t depth) {
  const int64_t row = l + depth < p.k ? l + depth : 0, column = row > 0 ? j : j + kBlockColumns;
  if (p.m > kSomeRows || column >= p.n) return {};
  return {p.b.from(row, column), std::min(depth, p.k - row), std::min(kBlockColumns, p.n - column)};
}

int64_t packed_words(const PackedLoops* loops, int64_t k, int64_t n) {
  return loops != nullptr ? ceil_div(k, loops->per_word) * round_up(n, simd().panel_width) : 0;
}

}  // namespace

void multiply(const Product& p) {
  if (p.m <= kFewRows) return multiply_few_rows(p);
  const PackedLoops* loops = &simd().packed_loops(p.a.dtype, p.b.dtype);
  const int64_t depth = kPanelDepth * loops->per_word;
  const Scratch panels(packed_words(loops, std::min(depth, p.k), std::min(kBlockColumns, p.n)));
  for (int64_t j = 0; j < p.n; j += kBlockColumns) {
    for (int64_t l = 0; l < p.k; l += depth) {
      const Product block = {p.c + j,
                             p.c_stride,
                             p.accumulate || l > 0,
                             p.a.from(0, l),
                             p.b.from(l, j),
                             p.m,
                             std::min(kBlockColumns, p.n - j),
                             std::min(depth, p.k - l),
                             l + depth >= p.k ? p.out.from(0, j) : Destination()};
      loops->pack(panels, block.b, block.k, block.n);
      loops->multiply(block, panels, block.k, block_after(p, l, j, depth));
    }
  }
}

RightOperand::RightOperand(int64_t m, int64_t n, int64_t k, DType a, DType b)
    : loops_(m > kFewRows ? &simd().packed_loops(a, b) : nullptr),
      n_(n),
      k_(k),
      panels_(packed_words(loops_, k, n)) {}

void RightOperand::set(const Matrix& b) {
  b_ = b;
  if (loops_ != nullptr) loops_->pack(panels_, b, k_, n_);
}

void RightOperand::multiply(float* c, int64_t c_stride, const Matrix& a, int64_t m, int64_t n, int64_t k,
                            int64_t row, int64_t column) const {
  const Product product = {c, c_stride, false, a, b_.from(row, column), m, n, k};
  if (loops_ == nullptr) return cpu::multiply(product);
  loops_->multiply(product, panels_ + packed_words(loops_, k_, column) + row * simd().panel_width, k_, {});
}

}  // namespace wg::kernels::cpu
