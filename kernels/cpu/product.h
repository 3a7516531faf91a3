// One thread's matrix products, from which GEMM and attention are built.
#pragma once

#include <widegrad/kernels/cpu/rows.h>

namespace wg::kernels::cpu {

/// Columns of b that multiply() packs at a time: with kPanelDepth rows, they fit the second-level cache.
inline constexpr int64_t kBlockColumns = 256;

void multiply(const Product& product);

/// A right-hand operand that is packed once and then serves many products.
class RightOperand {
 public:
  /// For b [k, n] and left-hand operands of at most `m` rows, which have these dtypes.
  RightOperand(int64_t m, int64_t n, int64_t k, DType a, DType b);

  void set(const Matrix& b);
  /// c [m, n] = a [m, k] @ the [k, n] of b that start at `row` and `column`. Only an fp32 `a` may leave out
  /// rows of b, and `column` is a multiple of the panel width.
  void multiply(float* c, int64_t c_stride, const Matrix& a, int64_t m, int64_t n, int64_t k, int64_t row,
                int64_t column) const;

 private:
  const PackedLoops* loops_;  // null if b is read where it lies
  int64_t n_, k_;
  Scratch panels_;
  Matrix b_ = {};
};

}  // namespace wg::kernels::cpu
