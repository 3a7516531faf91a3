// What the CPU kernels that work row by row share: scratch memory, the split between threads, sums over rows
// and the normalisation of one row.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include <widegrad/core/allocator.h>
#include <widegrad/kernels/cpu/simd.h>
#include <widegrad/kernels/cpu/tiles.h>
#include <widegrad/kernels/norm.h>

namespace wg::kernels::cpu {

/// Elements in a run that stays in the first-level cache beside a few others.
inline constexpr int64_t kRunLength = 1024;

/// parallel_for's grain for items of `elements` each: less work than this does not pay for waking a thread.
inline int64_t grain_for(int64_t elements) { return ceil_div(16384, std::max<int64_t>(elements, 1)); }

/// Uninitialised floats that start on a cache line.
class Scratch : wg::detail::Scoped {
 public:
  // glibc's heap does not reuse what an aligned allocation frees once small ones settle beside it, and grew
  // by over 100 MiB in a step. So this aligns within a plain one.
  explicit Scratch(int64_t count)
      : memory_(std::make_unique_for_overwrite<float[]>(count + kLine / sizeof(float))) {}

  operator float*() const {
    return memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kLine / sizeof(float);
  }

 private:
  static constexpr size_t kLine = 64;
  std::unique_ptr<float[]> memory_;
};

/// A contiguous tensor's elements; none for an undefined one.
std::vector<float> widened(const Tensor& x);

/// Calls body(begin, end, sums) in parallel on short ranges that cover [0, rows), each with `width` zeroed
/// floats to add to, and returns their totals. Those are formed in fp64 and in a fixed order.
std::vector<float> sum_over_rows(int64_t rows, int64_t row_elements, int64_t width,
                                 const std::function<void(int64_t, int64_t, float*)>& body);

struct RowStats {
  float mean, rstd;
};

/// y = (x - mean) * rstd, where RMSNorm's mean is 0.
RowStats normalize_row(NormKind kind, float epsilon, float* y, const float* x, int64_t n);

/// Turns `grad`, the gradient of normalize_row's result `y`, into that of its input.
void normalize_row_backward(NormKind kind, float rstd, float* grad, const float* y, int64_t n);

}  // namespace wg::kernels::cpu
