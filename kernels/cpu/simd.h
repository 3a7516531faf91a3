// The vectorised loops that the CPU kernels are made of. Each works on a run of n fp32 values at any
// alignment, and a result may overwrite an input.
#pragma once

#include <cstddef>
#include <cstdint>

#include <widegrad/kernels/master.h>

namespace wg::kernels::cpu {

/// A view of a float matrix, one of whose strides is 1.
struct Matrix {
  const std::byte* data;
  DType dtype;
  int64_t row_stride, column_stride;

  /// The part that starts at this element.
  Matrix from(int64_t row, int64_t column) const {
    return {data + (row * row_stride + column * column_stride) * size_of(dtype), dtype, row_stride,
            column_stride};
  }
  Matrix t() const { return {data, dtype, column_stride, row_stride}; }
};

inline Matrix row_major(const float* data, int64_t row_stride) {
  return {reinterpret_cast<const std::byte*>(data), DType::fp32, row_stride, 1};
}

/// The part of a matrix that is read next, and so is worth fetching into the cache.
struct Upcoming {
  Matrix x = {};
  int64_t rows = 0, columns = 0;
};

/// Where a product's finished sums go: rows (+)= sums + bias, rounded once. No data means nowhere.
struct Destination {
  std::byte* data = nullptr;
  DType dtype = DType::fp32;
  int64_t stride = 0;
  bool accumulate = false;
  const float* bias = nullptr;

  Destination from(int64_t row, int64_t column) const {
    if (data == nullptr) return {};
    return {data + (row * stride + column) * size_of(dtype), dtype, stride, accumulate,
            bias != nullptr ? bias + column : nullptr};
  }
};

/// c [m, n] (+)= a [m, k] @ b [k, n], summed in fp32. With a destination, which may be c itself, that is
/// where the result is, and c is only a workspace.
struct Product {
  float* c;
  int64_t c_stride;
  bool accumulate;
  Matrix a, b;
  int64_t m, n, k;
  Destination out;
};

/// The stretch of k, in packed words, that a product sums in registers before it adds to c.
inline constexpr int64_t kPanelDepth = 256;

/// A product's loops for one way to pack its operands into 4-byte words.
struct PackedLoops {
  /// Values of k in a word.
  int64_t per_word;
  /// Packs b [k, n] into whole panels of panel_width columns, which start on a cache line.
  void (*pack)(float* panels, const Matrix& b, int64_t k, int64_t n);
  /// Works out `product` with b taken from panels, which may have been packed with a larger n, or with a
  /// larger k if the product's own fills whole words.
  void (*multiply)(const Product& product, const float* panels, int64_t packed_k, const Upcoming& next_b);
};

/// The most groups of moments that one call encodes.
inline constexpr int64_t kMostGroups = 32;

struct Simd {
  /// Columns in a packed panel.
  int64_t panel_width;
  bool is_avx512;

  /// y = x, read as `dtype`.
  void (*widen)(float* y, const std::byte* x, DType dtype, int64_t n);
  /// y (+)= x, rounded to `dtype` bit for bit as core/half.h rounds.
  void (*narrow)(std::byte* y, DType dtype, bool accumulate, const float* x, int64_t n);

  float (*sum)(const float* x, int64_t n);
  float (*max)(const float* x, int64_t n);
  float (*dot)(const float* a, const float* b, int64_t n);

  /// y = (x - shift) * scale
  void (*shift_scale)(float* y, const float* x, float shift, float scale, int64_t n);
  /// y += scale * x
  void (*add_scaled)(float* y, const float* x, float scale, int64_t n);
  /// y = a * b
  void (*multiply)(float* y, const float* a, const float* b, int64_t n);
  /// y += a * b
  void (*add_product)(float* y, const float* a, const float* b, int64_t n);
  /// y = exp(x - shift). Returns the sum of y.
  double (*exp)(float* y, const float* x, float shift, int64_t n);
  /// y = tanh(scale * x)
  void (*tanh)(float* y, const float* x, float scale, int64_t n);

  void (*gelu)(float* y, const float* x, int64_t n);
  void (*gelu_backward)(float* dx, const float* dy, const float* x, int64_t n);
  /// In these four, x and dx hold 2n values.
  void (*geglu)(float* y, const float* x, int64_t n);
  void (*geglu_backward)(float* dx, const float* dy, const float* x, int64_t n);
  void (*swiglu)(float* y, const float* x, int64_t n);
  void (*swiglu_backward)(float* dx, const float* dy, const float* x, int64_t n);
  /// Turns each pair (x[i], x[n + i]) by the angle with cosine table[i] and sine direction * table[n + i].
  void (*rotate)(float* y, const float* x, const float* table, float direction, int64_t n);

  /// Whole groups of moments, as moment_codes.h has them. `noise` is the first element's.
  void (*decode_groups)(float* x, const int8_t* codes, const BFloat16* scales, int64_t groups);
  void (*encode_groups)(int8_t* codes, BFloat16* scales, const float* x, int64_t groups, uint32_t noise);
  /// Weights with Master::byte.
  void (*join_bytes)(float* x, const BFloat16* weights, const int8_t* bytes, int64_t n);
  void (*split_bytes)(BFloat16* weights, int8_t* bytes, const float* x, int64_t n, Rounding rounding,
                      uint32_t noise);

  /// The fastest loops for operands of these dtypes.
  const PackedLoops& (*packed_loops)(DType a, DType b);
  /// Writes sums [m, n] to `out`.
  void (*deliver)(const Destination& out, const float* sums, int64_t stride, int64_t m, int64_t n);
};

/// The loops for the best instruction set that this processor has.
const Simd& simd();

}  // namespace wg::kernels::cpu
