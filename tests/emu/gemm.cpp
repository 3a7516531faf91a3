#include "tests/emu/gemm.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include <cuda_fp8.h>

#include <widegrad/core/half.h>

#include "tests/emu/control.h"
#include "tests/emu/runtime.h"

namespace wg::emu {
namespace {

void check_matrix(const MatrixLayout& m, const char* name) {
  WG_EMU_REQUIRE(m.type == CUDA_R_32F || m.type == CUDA_R_16BF || m.type == CUDA_R_16F || m.is_fp8(),
                 "cuBLASLt: %s has type %d, not fp32, bf16, fp16 or fp8", name, m.type);
  WG_EMU_REQUIRE(m.order == CUBLASLT_ORDER_COL, "cuBLASLt: %s is not column-major", name);
  WG_EMU_REQUIRE(std::min(m.rows, m.columns) >= 1 && std::max({m.rows, m.columns, m.ld}) <= INT32_MAX,
                 "cuBLASLt: %s is %ld x %ld with ld %ld; each has to be between 1 and 2^31 - 1", name, m.rows,
                 m.columns, m.ld);
  WG_EMU_REQUIRE(m.ld >= m.rows, "cuBLASLt: %s has ld %ld, less than its %ld rows", name, m.ld, m.rows);
  WG_EMU_REQUIRE(m.batch >= 1 && m.batch_stride >= 0, "cuBLASLt: %s has batch count %d and batch stride %ld",
                 name, m.batch, m.batch_stride);
}

/// The matrices of a batch follow one another, or share columns side by side.
void check_output(const MatrixLayout& m, const char* name) {
  check_matrix(m, name);
  const bool stacked = m.batch_stride >= (m.columns - 1) * m.ld + m.rows;
  const bool interleaved = m.batch_stride >= m.rows && m.ld >= (m.batch - 1) * m.batch_stride + m.rows;
  WG_EMU_REQUIRE(m.batch == 1 || stacked || interleaved,
                 "cuBLASLt: with batch stride %ld the matrices of %s overlap", m.batch_stride, name);
}

void check_epilogue(const GemmProblem& problem) {
  const MatmulDescriptor& op = problem.op;
  const uint32_t rest = op.epilogue & ~uint32_t{CUBLASLT_EPILOGUE_BIAS};
  WG_EMU_REQUIRE(op.epilogue == CUBLASLT_EPILOGUE_DEFAULT || op.epilogue == CUBLASLT_EPILOGUE_BIAS ||
                     rest == CUBLASLT_EPILOGUE_GELU || rest == CUBLASLT_EPILOGUE_GELU_AUX ||
                     op.has_gelu_gradient(),
                 "cuBLASLt: epilogue %u is not emulated", op.epilogue);
  const auto has_d_type = [&](int32_t type) { return type == -1 || type == problem.d.type; };
  if (op.has_bias()) {
    WG_EMU_REQUIRE(op.bias != nullptr, "cuBLASLt: the bias pointer is not set; the heuristic reads it too");
    WG_EMU_REQUIRE(has_d_type(op.bias_type), "cuBLASLt: the bias has to have the type of D");
    check_matrix(problem.bias(), "the bias");
  }
  if (op.has_aux()) {
    WG_EMU_REQUIRE(op.aux != nullptr, "cuBLASLt: the aux pointer is not set; the heuristic reads it too");
    WG_EMU_REQUIRE(has_d_type(op.aux_type), "cuBLASLt: aux has to have the type of D");
    WG_EMU_REQUIRE(op.aux_ld % 8 == 0 && op.aux_batch_stride % 8 == 0,
                   "cuBLASLt: aux has ld %ld and batch stride %ld, which have to be multiples of 8",
                   op.aux_ld, op.aux_batch_stride);
    check_output(problem.aux(), "aux");
  }
}

void check_fp8(const GemmProblem& p) {
  const int architecture = settings().architecture;
  WG_EMU_REQUIRE(architecture >= 89, "cuBLASLt: sm_%d has no fp8", architecture);
  WG_EMU_REQUIRE(p.b.is_fp8() && (p.a.type == CUDA_R_8F_E4M3 || p.b.type == CUDA_R_8F_E4M3),
                 "cuBLASLt: with fp8, A and B both have it, and at most one is e5m2");
  WG_EMU_REQUIRE(p.c.type == p.d.type && !p.d.is_fp8(),
                 "cuBLASLt: only a D of C's type, and not fp8, is emulated");
  WG_EMU_REQUIRE(
      architecture / 10 == 10 || (p.op.transpose_a == CUBLAS_OP_T && p.op.transpose_b == CUBLAS_OP_N),
      "cuBLASLt: on sm_%d, fp8 needs A transposed and B not", architecture);
  for (const MatrixLayout& m : {p.a, p.b, p.c, p.d}) {
    WG_EMU_REQUIRE(
        (m.rows | m.ld | m.batch_stride) * m.element_bytes() % 16 == 0,
        "cuBLASLt: with fp8, columns and strides are multiples of 16 bytes, not %ld rows with ld %ld", m.rows,
        m.ld);
  }
  WG_EMU_REQUIRE(!p.op.has_gelu() && !p.op.has_aux(), "cuBLASLt: GELU after fp8 is not emulated");
}

/// From NVIDIA's own conversions.
float fp8_element(cudaDataType type, uint8_t code) {
  Float16 half{};
  half.bits = __nv_cvt_fp8_to_halfraw(code, type == CUDA_R_8F_E4M3 ? __NV_E4M3 : __NV_E5M2).x;
  return static_cast<float>(half);
}

int64_t element_index(const MatrixLayout& m, int64_t matrix, int64_t row, int64_t column) {
  return matrix * m.batch_stride + column * m.ld + row;
}

float load_element(const void* data, cudaDataType type, int64_t index) {
  if (type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2)
    return fp8_element(type, static_cast<const uint8_t*>(data)[index]);
  if (type == CUDA_R_32F) return static_cast<const float*>(data)[index];
  if (type == CUDA_R_16BF) return static_cast<float>(static_cast<const BFloat16*>(data)[index]);
  return static_cast<float>(static_cast<const Float16*>(data)[index]);
}

void store_element(void* data, cudaDataType type, int64_t index, float value) {
  if (type == CUDA_R_32F) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = type == CUDA_R_16BF ? BFloat16(value).bits : Float16(value).bits;
  }
}

float rounded_to(cudaDataType type, float value) {
  if (type == CUDA_R_32F) return value;
  return type == CUDA_R_16BF ? static_cast<float>(BFloat16(value)) : static_cast<float>(Float16(value));
}

/// op(matrix) in fp32, column-major and dense.
std::vector<float> unpack_matrix(const void* data, const MatrixLayout& m, int64_t matrix, bool transpose) {
  std::vector<float> dense(m.rows * m.columns);
  for (int64_t column = 0; column < m.columns; ++column) {
    for (int64_t row = 0; row < m.rows; ++row) {
      dense[transpose ? row * m.columns + column : column * m.rows + row] =
          load_element(data, m.type, element_index(m, matrix, row, column));
    }
  }
  return dense;
}

/// Terms [begin, end) of a dot product. An Ampere tensor core takes eight at a time: it cuts them and the
/// running sum to 25 bits below the top of the largest, adds them, and rounds toward zero.
float truncating_dot(const float* left, int64_t stride, const float* right, int64_t begin, int64_t end) {
  const auto step_of = [](double value, int bits) { return std::ldexp(1.0, std::ilogb(value) + 1 - bits); };
  double sum = 0;
  for (; begin < end; begin += 8) {
    double terms[9] = {sum}, largest = 0;
    for (int64_t i = begin; i < std::min(begin + 8, end); ++i)
      terms[1 + i - begin] = double{left[i * stride]} * right[i];
    for (const double term : terms) largest = std::max(largest, std::abs(term));
    const double step = std::isnormal(largest) ? step_of(largest, 25) : 1;
    sum = 0;
    for (const double term : terms) sum += std::trunc(term / step) * step;
    if (std::isnormal(sum)) sum -= std::fmod(sum, step_of(sum, 24));
  }
  return static_cast<float>(sum);
}

float tanh_gelu(float x) { return 0.5F * x * (1 + std::tanh(0.7978845608F * (x + 0.044715F * x * x * x))); }

float tanh_gelu_slope(float x) {
  const float t = std::tanh(0.7978845608F * (x + 0.044715F * x * x * x));
  return 0.5F * (1 + t) + 0.5F * x * (1 - t * t) * 0.7978845608F * (1 + 3 * 0.044715F * x * x);
}

void finish_column(const GemmCall& call, int64_t matrix, int64_t column, const std::vector<float>& sums) {
  const GemmProblem& p = call.problem;
  const auto factor = [](const void* scale) {
    return scale == nullptr ? 1 : *static_cast<const float*>(scale);
  };
  for (int64_t row = 0; row < p.d.rows; ++row) {
    float value = call.alpha * factor(p.op.a_scale) * factor(p.op.b_scale) * sums[row];
    if (call.beta != 0)
      value += call.beta * load_element(call.c, p.c.type, element_index(p.c, matrix, row, column));
    if (call.coarse) value = rounded_to(p.d.type, value);
    if (p.op.has_bias())
      value += load_element(p.op.bias, p.bias_type(), element_index(p.bias(), matrix, row, 0));
    if (p.op.has_gelu_gradient())
      value *= tanh_gelu_slope(load_element(p.op.aux, p.d.type, element_index(p.aux(), matrix, row, column)));
    if (p.op.writes_aux())
      store_element(p.op.aux, p.d.type, element_index(p.aux(), matrix, row, column), value);
    if (p.op.has_gelu()) value = tanh_gelu(value);
    store_element(call.d, p.d.type, element_index(p.d, matrix, row, column), value);
  }
}

}  // namespace

void GemmProblem::check() const {
  WG_EMU_REQUIRE(op.compute_type == CUBLAS_COMPUTE_32F && op.scale_type == CUDA_R_32F,
                 "cuBLASLt: needs CUBLAS_COMPUTE_32F with fp32 alpha and beta");
  WG_EMU_REQUIRE(op.pointer_mode == CUBLASLT_POINTER_MODE_HOST,
                 "cuBLASLt: only host alpha and beta are emulated");
  for (const int32_t transpose : {op.transpose_a, op.transpose_b}) {
    WG_EMU_REQUIRE(transpose == CUBLAS_OP_N || transpose == CUBLAS_OP_T, "cuBLASLt: %d is not N or T",
                   transpose);
  }
  check_matrix(a, "A");
  check_matrix(b, "B");
  check_matrix(c, "C");
  check_output(d, "D");
  if (a.is_fp8()) check_fp8(*this);
  WG_EMU_REQUIRE(a.is_fp8() || (op.a_scale == nullptr && op.b_scale == nullptr),
                 "cuBLASLt: only fp8 takes a scale");
  WG_EMU_REQUIRE(
      a.is_fp8() || (a.type == b.type && c.type == d.type && (d.type == a.type || d.type == CUDA_R_32F)),
      "cuBLASLt: types A %d, B %d, C %d, D %d: A and B share one, and C and D have that or fp32", a.type,
      b.type, c.type, d.type);
  const int64_t m = op.transpose_a == CUBLAS_OP_N ? a.rows : a.columns;
  const int64_t k = op.transpose_b == CUBLAS_OP_N ? b.rows : b.columns;
  const int64_t n = op.transpose_b == CUBLAS_OP_N ? b.columns : b.rows;
  WG_EMU_REQUIRE(k == depth() && d.rows == m && d.columns == n && c.rows == m && c.columns == n,
                 "cuBLASLt: shapes do not fit: op(A) %ld x %ld, op(B) %ld x %ld, C %ld x %ld, D %ld x %ld", m,
                 depth(), k, n, c.rows, c.columns, d.rows, d.columns);
  WG_EMU_REQUIRE(a.batch == d.batch && b.batch == d.batch && c.batch == d.batch,
                 "cuBLASLt: batch counts differ: A %d, B %d, C %d, D %d", a.batch, b.batch, c.batch, d.batch);
  check_epilogue(*this);
}

uint64_t GemmProblem::fingerprint() const {
  uint64_t hash = 0;
  const auto mix = [&](auto... values) {
    ((hash = (hash + static_cast<uint64_t>(values) + 1) * 0x9e3779b97f4a7c15U), ...);
  };
  mix(op.transpose_a, op.transpose_b, op.epilogue, op.has_aux() ? op.aux_ld : 0);
  for (const MatrixLayout& m : {a, b, c, d})
    mix(m.type, m.rows, m.columns, m.ld, m.batch, m.batch > 1 ? m.batch_stride : 0);
  return hash;
}

void GemmCall::compute() const {
  const int64_t m = problem.d.rows, k = problem.depth();
  std::vector<float> sums(m), part_sums(m);
  for (int64_t matrix = 0; matrix < problem.d.batch; ++matrix) {
    const std::vector<float> left =
        unpack_matrix(a, problem.a, matrix, problem.op.transpose_a == CUBLAS_OP_T);
    const std::vector<float> right =
        unpack_matrix(b, problem.b, matrix, problem.op.transpose_b == CUBLAS_OP_T);
    for (int64_t column = 0; column < problem.d.columns; ++column) {
      std::ranges::fill(sums, 0.0F);
      for (int part = 0; part < parts; ++part) {
        const int64_t begin = k * part / parts, end = k * (part + 1) / parts;
        if (coarse && problem.a.type != CUDA_R_32F) {
          for (int64_t row = 0; row < m; ++row)
            part_sums[row] = truncating_dot(&left[row], m, &right[column * k], begin, end);
        } else {
          std::ranges::fill(part_sums, 0.0F);
          for (int64_t i = begin; i < end; ++i) {
            const float factor = right[column * k + i];
            for (int64_t row = 0; row < m; ++row) part_sums[row] += left[i * m + row] * factor;
          }
        }
        for (int64_t row = 0; row < m; ++row) {
          sums[row] += narrow_parts ? rounded_to(problem.d.type, part_sums[row]) : part_sums[row];
        }
      }
      finish_column(*this, matrix, column, sums);
    }
  }
}

}  // namespace wg::emu
