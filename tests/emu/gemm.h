// A cuBLASLt call with its descriptors unpacked: the rules it has to meet, and its arithmetic.
#pragma once

#include <cstdint>

#include <cublasLt.h>

namespace wg::emu {

/// A batch of column-major matrices.
struct MatrixLayout {
  cudaDataType type;
  int64_t rows, columns, ld;
  int32_t order = CUBLASLT_ORDER_COL;
  int32_t batch = 1;
  int64_t batch_stride = 0;

  bool is_fp8() const { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }
  int64_t element_bytes() const { return type == CUDA_R_32F ? 4 : is_fp8() ? 1 : 2; }
  int64_t bytes() const { return batch * rows * columns * element_bytes(); }
  int64_t span_bytes() const {
    return ((batch - 1) * batch_stride + (columns - 1) * ld + rows) * element_bytes();
  }
  bool operator==(const MatrixLayout&) const = default;
};

struct MatmulDescriptor {
  cublasComputeType_t compute_type;
  cudaDataType scale_type;
  int32_t pointer_mode = CUBLASLT_POINTER_MODE_HOST;
  int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  int32_t bias_type = -1, aux_type = -1;
  int64_t bias_batch_stride = 0;
  void* aux = nullptr;
  int64_t aux_ld = 0, aux_batch_stride = 0;
  int32_t processors = 0;
  const void *a_scale = nullptr, *b_scale = nullptr;

  bool has_bias() const { return (epilogue & CUBLASLT_EPILOGUE_BIAS) != 0; }
  bool has_gelu() const { return (epilogue & CUBLASLT_EPILOGUE_GELU) != 0; }
  bool has_gelu_gradient() const { return epilogue == CUBLASLT_EPILOGUE_DGELU; }
  bool writes_aux() const { return (epilogue & CUBLASLT_EPILOGUE_GELU_AUX) == CUBLASLT_EPILOGUE_GELU_AUX; }
  bool has_aux() const { return writes_aux() || has_gelu_gradient(); }
};

/// D = epilogue(alpha op(A) op(B) + beta C).
struct GemmProblem {
  MatmulDescriptor op;
  MatrixLayout a, b, c, d;

  int64_t depth() const { return op.transpose_a == CUBLAS_OP_N ? a.columns : a.rows; }
  cudaDataType bias_type() const { return a.is_fp8() && d.type == CUDA_R_32F ? CUDA_R_16BF : d.type; }
  MatrixLayout bias() const {
    return {bias_type(), d.rows, 1, d.rows, d.order, d.batch, op.bias_batch_stride};
  }
  MatrixLayout aux() const {
    return {d.type, d.rows, d.columns, op.aux_ld, d.order, d.batch, op.aux_batch_stride};
  }

  /// Reports the first rule that the descriptors break.
  void check() const;
  /// Differs between problems that could need different algorithms. Pointers play no part.
  uint64_t fingerprint() const;
};

struct GemmCall {
  GemmProblem problem;
  float alpha, beta;
  const void *a, *b, *c;
  void* d;
  /// The sum is made in this many parts, which are rounded to D's type if `narrow_parts`.
  int parts;
  bool narrow_parts;
  bool coarse;  ///< See Fault::rounds_coarsely.

  void compute() const;
};

}  // namespace wg::emu
