// Row-major out = a @ b is column-major out' = b' @ a', so cuBLASLt's A is our b and its B is our a.
#include <algorithm>

#include <widegrad/core/allocator.h>
#include <widegrad/kernels/cuda/cublaslt.h>
#include <widegrad/kernels/cuda/cublaslt_loader.h>

#define WG_CUBLAS(call) check_cublas((call), #call)

namespace wg::kernels::cuda {
namespace {

constexpr int kMaxAlgorithms = 8;

void check_cublas(cublasStatus_t status, std::string_view call) {
  WG_ENSURE(status == CUBLAS_STATUS_SUCCESS, "{} failed with {}", call.substr(0, call.find('(')),
            cublasLtGetStatusName(status));
}

// Never destroyed: at exit the driver may already be gone.
cublasLtHandle_t cublas_handle() {
  static cublasLtHandle_t handle = [] {
    cublasLtHandle_t created = nullptr;
    WG_CUBLAS(cublasLtCreate(&created));
    return created;
  }();
  return handle;
}

// cuBLASLt refuses a value of the wrong size, so each use names the type that its header gives.
template <class T>
void set_attribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name,
                   std::type_identity_t<T> value) {
  WG_CUBLAS(cublasLtMatmulDescSetAttribute(operation, name, &value, sizeof value));
}
template <class T>
void set_attribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name,
                   std::type_identity_t<T> value) {
  WG_CUBLAS(cublasLtMatrixLayoutSetAttribute(layout, name, &value, sizeof value));
}
template <class T>
void set_attribute(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t name,
                   std::type_identity_t<T> value) {
  WG_CUBLAS(cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof value));
}

GemmForm::Matrix matrix_form(const Tensor& x, const Fp8Matrix& fp8 = {}) {
  const bool transposed = !is_row_major(x);
  const int inner = transposed ? 1 : 2, outer = transposed ? 2 : 1;
  const int64_t batch_stride = x.size(0) > 1 ? x.stride(0) : 0;
  const uintptr_t address =
      reinterpret_cast<uintptr_t>(x.bytes()) | batch_stride * size_of(x.dtype()) | kAlignment;
  // No kernel gains from more than 16 bytes, so the steps up to 256 would only multiply plans.
  const uintptr_t lowest_bit = address & -address;
  const auto alignment =
      static_cast<uint32_t>(lowest_bit == kAlignment ? lowest_bit : std::min<uintptr_t>(lowest_bit, 16));
  return {x.dtype(),       transposed,
          x.size(inner),   x.size(outer),
          x.stride(outer), batch_stride,
          alignment,       fp8.scale.defined() ? std::optional(fp8.format) : std::nullopt};
}

cublasLtMatmulDesc_t create_matmul_operation() {
  cublasLtMatmulDesc_t operation = nullptr;
  // This compute type keeps fp32 operands out of TF32.
  WG_CUBLAS(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  return operation;
}

}  // namespace

GemmForm::GemmForm(const Product& product)
    : a(matrix_form(product.a, product.fp8_a)),
      b(matrix_form(product.b, product.fp8_b)),
      out(matrix_form(product.out.tensor)),
      batch(product.a.size(0)),
      accumulate(product.out.accumulate),
      has_addend(product.addend.defined()),
      epilogue(product.epilogue == Epilogue::gelu            ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS
               : product.epilogue == Epilogue::gelu_backward ? CUBLASLT_EPILOGUE_DGELU
               : product.bias.defined()                      ? CUBLASLT_EPILOGUE_BIAS
                                                             : CUBLASLT_EPILOGUE_DEFAULT) {
  // The three share a layout.
  for (const Tensor& x : {product.addend, product.before_gelu}) {
    if (x.defined()) out.alignment = std::min(out.alignment, matrix_form(x).alignment);
  }
}

std::string to_string(const GemmForm& form) {
  const auto matrix = [](const GemmForm::Matrix& m) {
    const std::string type = !m.format ? to_string(m.dtype) : m.format == Fp8::e4m3 ? "e4m3" : "e5m2";
    return fmt::format("{}[{}, {}]{} (strides {}, {}; aligned {})", type, m.columns, m.rows,
                       m.transposed ? ".t" : "", m.batch_stride, m.leading, m.alignment);
  };
  return fmt::format("{} x {} {} {} @ {}{}{}{}", form.batch, matrix(form.out), form.accumulate ? "+=" : "=",
                     matrix(form.a), matrix(form.b),
                     (form.epilogue & CUBLASLT_EPILOGUE_BIAS) != 0 ? " + bias" : "",
                     form.has_addend ? " + addend" : "",
                     form.epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS ? ", then GELU"
                     : form.epilogue == CUBLASLT_EPILOGUE_DGELU       ? ", then the gradient of GELU"
                                                                      : "");
}

LtPlan::Layout LtPlan::describe(const GemmForm::Matrix& matrix, int64_t batch) {
  const cudaDataType type = !matrix.format
                                ? for_float("cuBLASLt", matrix.dtype, CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F)
                            : matrix.format == Fp8::e4m3 ? CUDA_R_8F_E4M3
                                                         : CUDA_R_8F_E5M2;
  cublasLtMatrixLayout_t created = nullptr;
  WG_CUBLAS(cublasLtMatrixLayoutCreate(&created, type, matrix.rows, matrix.columns, matrix.leading));
  Layout layout(created, cublasLtMatrixLayoutDestroy);
  if (batch > 1) {
    set_attribute<int32_t>(created, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    set_attribute<int64_t>(created, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }
  return layout;
}

LtPlan::LtPlan(const Product& product)
    : form_(product),
      operation_(create_matmul_operation(), cublasLtMatmulDescDestroy),
      a_(describe(form_.a, form_.batch)),
      b_(describe(form_.b, form_.batch)),
      out_(describe(form_.out, form_.batch)) {
  set_attribute<int32_t>(operation_.get(), CUBLASLT_MATMUL_DESC_TRANSA,
                         form_.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set_attribute<int32_t>(operation_.get(), CUBLASLT_MATMUL_DESC_TRANSB,
                         form_.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set_attribute<uint32_t>(operation_.get(), CUBLASLT_MATMUL_DESC_EPILOGUE, form_.epilogue);
  if (product.before_gelu.defined()) {
    set_attribute<int64_t>(operation_.get(), CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, form_.out.leading);
  }
  point_at(product);  // the heuristic reads these pointers' alignment
  const int64_t largest =
      std::max({form_.a.leading, form_.a.columns, form_.b.leading, form_.b.columns, form_.out.leading});
  if (largest <= INT32_MAX) ask_heuristic(product.a.device());
}

void LtPlan::point_at(const Product& product) const {
  if (product.is_fp8()) {
    set_attribute<const void*>(operation_.get(), CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                               product.fp8_b.scale.bytes());
    set_attribute<const void*>(operation_.get(), CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                               product.fp8_a.scale.bytes());
  }
  if (product.bias.defined()) {
    set_attribute<const void*>(operation_.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.bytes());
  }
  if (const Tensor& aux = product.before_gelu; aux.defined()) {
    set_attribute<const void*>(operation_.get(), CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER,
                               product.epilogue == Epilogue::gelu ? aux.mutable_bytes() : aux.bytes());
  }
}

void LtPlan::ask_heuristic(Device device) {
  Stream::current(device);  // makes the device current in this thread, as the handle needs
  cublasLtMatmulPreference_t preference = nullptr;
  WG_CUBLAS(cublasLtMatmulPreferenceCreate(&preference));
  const Owned<cublasLtMatmulPreferenceOpaque_t> owner(preference, cublasLtMatmulPreferenceDestroy);
  // What NVIDIA advises for Hopper and later. Earlier cards need less, and a plan takes only what it needs.
  set_attribute<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 32 << 20);
  // The other ways to split k round their partial sums to the output's dtype. That costs an fp32 output
  // nothing, and a weight's gradient, with few tiles and a long k, gains the most from a free choice.
  set_attribute<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                          form_.out.dtype == DType::fp32 ? CUBLASLT_REDUCTION_SCHEME_MASK
                                                         : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  set_attribute<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, form_.b.alignment);
  set_attribute<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, form_.a.alignment);
  set_attribute<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, form_.out.alignment);
  set_attribute<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, form_.out.alignment);

  algorithms_.resize(kMaxAlgorithms);
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(cublas_handle(), operation_.get(), b_.get(), a_.get(), out_.get(),
                                     out_.get(), preference, kMaxAlgorithms, algorithms_.data(), &found);
  // Some combinations that it has no kernel for, it calls invalid.
  if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE)
    check_cublas(status, "cublasLtMatmulAlgoGetHeuristic");
  algorithms_.resize(status == CUBLAS_STATUS_SUCCESS ? found : 0);
  std::erase_if(algorithms_, [](const auto& result) { return result.state != CUBLAS_STATUS_SUCCESS; });
}

void LtPlan::run(const Product& product, int algorithm) const {
  const Device device = product.a.device();
  const cublasLtMatmulHeuristicResult_t& chosen = algorithms_[algorithm];
  // The allocator orders reuse by stream, so streams never share a workspace.
  const auto workspace_bytes = static_cast<int64_t>(chosen.workspaceSize);
  const Tensor workspace =
      workspace_bytes > 0 ? Tensor::empty({workspace_bytes}, DType::uint8, device) : Tensor();
  point_at(product);
  const float beta = form_.accumulate || form_.has_addend ? 1 : 0;
  std::byte* out = product.out.tensor.mutable_bytes();
  const std::byte* addend = form_.has_addend ? product.addend.bytes() : out;
  WG_CUBLAS(cublasLtMatmul(cublas_handle(), operation_.get(), &product.alpha, product.b.bytes(), b_.get(),
                           product.a.bytes(), a_.get(), &beta, addend, out_.get(), out, out_.get(),
                           &chosen.algo, workspace.defined() ? workspace.mutable_bytes() : nullptr,
                           chosen.workspaceSize, Stream::current(device).native()));
}

}  // namespace wg::kernels::cuda
