// The double of cuBLASLt: descriptors, the heuristic, and the checks on a call's pointers.
#include <algorithm>
#include <cstring>
#include <new>

#include "tests/emu/faults.h"
#include "tests/emu/gemm.h"
#include "tests/emu/memory.h"
#include "tests/emu/queue.h"

struct cublasLtContext {
  int device;
};

namespace wg::emu {
namespace {

struct MatmulPreference {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  uint32_t alignment[4] = {256, 256, 256, 256};
};

/// Holds the caller to everything that the heuristic was told.
struct MatmulAlgorithm {
  uint64_t fingerprint, workspace_bytes;
  uint32_t alignment[4], bias_alignment, aux_alignment;
  int32_t parts;
  int32_t narrow_parts;
  int32_t place;  // among those offered
};

/// Our descriptors live in the storage of the header's opaque ones.
template <class T, class Opaque>
T& contents(Opaque* opaque) {
  static_assert(sizeof(T) <= sizeof(Opaque));
  WG_EMU_REQUIRE(opaque != nullptr, "cuBLASLt: a descriptor is null");
  return *reinterpret_cast<T*>(opaque);
}

template <class T, class Opaque>
cublasStatus_t initialize(Opaque* opaque, const T& value) {
  new (&contents<T>(opaque)) T(value);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Opaque>
cublasStatus_t destroy_descriptor(Opaque* opaque) {
  delete opaque;
  return CUBLAS_STATUS_SUCCESS;
}

/// Each field has the size that the header gives for its attribute.
struct AttributeValue {
  int attribute;
  const void* data;
  size_t bytes;

  template <class T>
  cublasStatus_t into(T& field) const {
    WG_EMU_REQUIRE(data != nullptr && bytes == sizeof field,
                   "cuBLASLt: attribute %d takes %zu bytes, not %zu", attribute, sizeof field, bytes);
    std::memcpy(&field, data, sizeof field);
    return CUBLAS_STATUS_SUCCESS;
  }
};

/// No kernel needs more than 16 bytes.
uint32_t useful_alignment(const void* pointer) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer) | 16U;
  return static_cast<uint32_t>(address & -address);
}

GemmProblem checked_problem(cublasLtHandle_t handle, cublasLtMatmulDesc_t op, cublasLtMatrixLayout_t a,
                            cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d) {
  WG_EMU_REQUIRE(handle != nullptr && handle->device == current_device(),
                 "cuBLASLt: the handle is null, or was made on another device");
  const GemmProblem problem = {contents<MatmulDescriptor>(op), contents<MatrixLayout>(a),
                               contents<MatrixLayout>(b), contents<MatrixLayout>(c),
                               contents<MatrixLayout>(d)};
  problem.check();
  return problem;
}

Fault fault_for(const GemmProblem& problem) {
  const bool has_epilogue = problem.op.epilogue != CUBLASLT_EPILOGUE_DEFAULT;
  return faults().cublas == Fault::none && has_epilogue ? faults().cublas_epilogues : faults().cublas;
}

/// Checks a matrix's pointer and declares it as an operand, written unless the pointer is const.
template <class Pointer>
void use_matrix(const char* name, Pointer data, const MatrixLayout& layout, int64_t alignment) {
  WG_EMU_REQUIRE(reinterpret_cast<uintptr_t>(data) % std::max(alignment, layout.element_bytes()) == 0,
                 "cuBLASLt: %s at %p lacks the alignment of %ld bytes that the heuristic was told of", name,
                 data, alignment);
  note_operand(data, layout.span_bytes(), layout.bytes());
}

/// A matrix with gaps may have another one in them, so only a dense D can be judged by its span.
void check_apart(const GemmCall& call, const char* name, const void* data, const MatrixLayout& layout) {
  const MatrixLayout& d = call.problem.d;
  const int64_t offset = static_cast<const char*>(data) - static_cast<const char*>(call.d);
  const bool inside =
      offset == 0 || (d.span_bytes() == d.bytes() && offset < d.bytes() && -offset < layout.span_bytes());
  WG_EMU_REQUIRE(!inside, "cuBLASLt: D overlaps %s", name);
}

void use_operands(const GemmCall& call, const MatmulAlgorithm& algorithm) {
  const GemmProblem& p = call.problem;
  use_matrix("A", call.a, p.a, algorithm.alignment[0]);
  use_matrix("B", call.b, p.b, algorithm.alignment[1]);
  if (call.beta != 0) use_matrix("C", call.c, p.c, algorithm.alignment[2]);
  use_matrix("D", call.d, p.d, algorithm.alignment[3]);
  if (p.op.has_bias()) use_matrix("the bias", p.op.bias, p.bias(), algorithm.bias_alignment);
  if (p.op.writes_aux()) use_matrix("aux", p.op.aux, p.aux(), algorithm.aux_alignment);
  if (p.op.has_gelu_gradient()) use_matrix<const void*>("aux", p.op.aux, p.aux(), algorithm.aux_alignment);
  for (const void* scale : {p.op.a_scale, p.op.b_scale}) {
    if (scale != nullptr) use_matrix("a scale", scale, {CUDA_R_32F, 1, 1, 1}, 4);
  }
  check_apart(call, "A", call.a, p.a);
  check_apart(call, "B", call.b, p.b);
  if (p.op.has_aux()) check_apart(call, "aux", p.op.aux, p.aux());
  if (call.c == call.d) {
    WG_EMU_REQUIRE(p.c == p.d, "cuBLASLt: C and D are one matrix, but have different layouts");
  } else if (call.beta != 0) {
    check_apart(call, "C", call.c, p.c);
  }
}

}  // namespace

extern "C" {

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }
const char* cublasLtGetStatusName(cublasStatus_t status) {
  return status == CUBLAS_STATUS_SUCCESS ? "CUBLAS_STATUS_SUCCESS" : "CUBLAS_STATUS_NOT_SUPPORTED";
}
const char* cublasLtGetStatusString(cublasStatus_t status) { return cublasLtGetStatusName(status); }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = new cublasLtContext{current_device()};
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy_descriptor(handle); }

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t /*size*/,
                                                 cudaDataType type, uint64_t rows, uint64_t columns,
                                                 int64_t ld) {
  return initialize(layout,
                    MatrixLayout{type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), ld});
}
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t ld) {
  return cublasLtMatrixLayoutInit(*layout = new cublasLtMatrixLayoutOpaque_t, type, rows, columns, ld);
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy_descriptor(layout);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void* data,
                                                size_t bytes) {
  auto& fields = contents<MatrixLayout>(layout);
  const AttributeValue value = {attribute, data, bytes};
  if (attribute == CUBLASLT_MATRIX_LAYOUT_ORDER) return value.into(fields.order);
  if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return value.into(fields.batch);
  if (attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) return value.into(fields.batch_stride);
  violation("cuBLASLt: layout attribute %d is not emulated", attribute);
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t op, size_t /*size*/,
                                               cublasComputeType_t compute, cudaDataType_t scale) {
  return initialize(op, MatmulDescriptor{compute, scale});
}
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* op, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return cublasLtMatmulDescInit(*op = new cublasLtMatmulDescOpaque_t, compute, scale);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t op) { return destroy_descriptor(op); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t op,
                                              cublasLtMatmulDescAttributes_t attribute, const void* data,
                                              size_t bytes) {
  auto& fields = contents<MatmulDescriptor>(op);
  const AttributeValue value = {attribute, data, bytes};
  if (attribute == CUBLASLT_MATMUL_DESC_POINTER_MODE) return value.into(fields.pointer_mode);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) return value.into(fields.transpose_a);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSB) return value.into(fields.transpose_b);
  if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE) return value.into(fields.epilogue);
  if (attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return value.into(fields.bias);
  if (attribute == CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE) return value.into(fields.bias_type);
  if (attribute == CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE) return value.into(fields.bias_batch_stride);
  if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER) return value.into(fields.aux);
  if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE) return value.into(fields.aux_type);
  if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD) return value.into(fields.aux_ld);
  if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE) return value.into(fields.aux_batch_stride);
  if (attribute == CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET) return value.into(fields.processors);
  if (attribute == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER) return value.into(fields.a_scale);
  if (attribute == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER) return value.into(fields.b_scale);
  violation("cuBLASLt: matmul attribute %d is not emulated", attribute);
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t preference, size_t /*size*/) {
  return initialize(preference, MatmulPreference{});
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return cublasLtMatmulPreferenceInit(*preference = new cublasLtMatmulPreferenceOpaque_t);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy_descriptor(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* data, size_t bytes) {
  auto& fields = contents<MatmulPreference>(preference);
  const AttributeValue value = {attribute, data, bytes};
  if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return value.into(fields.workspace_bytes);
  if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) return value.into(fields.reductions);
  const int matrix = attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
  if (matrix >= 0 && matrix < 4) return value.into(fields.alignment[matrix]);
  violation("cuBLASLt: preference attribute %d is not emulated", attribute);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t op,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int requested,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
  const GemmProblem problem = checked_problem(handle, op, a, b, c, d);
  const auto& wishes = contents<MatmulPreference>(preference);
  WG_EMU_REQUIRE(requested > 0, "cuBLASLt: the heuristic is asked for %d algorithms", requested);
  for (const uint32_t alignment : wishes.alignment) {
    WG_EMU_REQUIRE(alignment > 0 && (alignment & (alignment - 1)) == 0,
                   "cuBLASLt: an alignment of %u bytes is not a power of two", alignment);
    WG_EMU_REQUIRE(alignment >= 16 || !problem.a.is_fp8(), "cuBLASLt: fp8 needs an alignment of 16 bytes");
  }
  *count = 0;
  if (fault_for(problem) == Fault::refuses) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (fault_for(problem) == Fault::objects) return CUBLAS_STATUS_INVALID_VALUE;
  const auto offer = [&](int parts, bool narrow_parts) {
    const uint64_t workspace =
        parts == 1 || narrow_parts ? 0 : 4 * parts * problem.d.rows * problem.d.columns;
    if (*count == requested || workspace > wishes.workspace_bytes) return;
    MatmulAlgorithm algorithm = {problem.fingerprint(),
                                 workspace,
                                 {},
                                 useful_alignment(problem.op.bias),
                                 useful_alignment(problem.op.aux),
                                 parts,
                                 narrow_parts,
                                 *count};
    std::ranges::copy(wishes.alignment, algorithm.alignment);
    cublasLtMatmulHeuristicResult_t& result = results[(*count)++];
    result = {.workspaceSize = workspace, .state = CUBLAS_STATUS_SUCCESS, .wavesCount = 1};
    initialize(&result.algo, algorithm);
  };
  // The least accurate algorithm that the preference allows comes first.
  if ((wishes.reductions & ~uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}) != 0) offer(4, true);
  const bool may_split = (wishes.reductions & CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) != 0;
  if (may_split) offer(2, false);
  offer(1, false);
  if (may_split) offer(4, false);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t handle, cublasLtMatmulDesc_t op,
                                       cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                       cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                       const cublasLtMatmulAlgo_t* algo,
                                       cublasLtMatmulHeuristicResult_t* result) {
  const auto& algorithm = contents<const MatmulAlgorithm>(algo);
  if (algorithm.fingerprint != checked_problem(handle, op, a, b, c, d).fingerprint())
    return CUBLAS_STATUS_NOT_SUPPORTED;
  result->workspaceSize = algorithm.workspace_bytes;
  return result->state = CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t op, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algo, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  const GemmProblem problem = checked_problem(handle, op, a_layout, b_layout, c_layout, d_layout);
  const auto algorithm = contents<const MatmulAlgorithm>(algo);
  WG_EMU_REQUIRE(algorithm.fingerprint == problem.fingerprint(),
                 "cuBLASLt: the algorithm was chosen for other shapes, types, strides or another epilogue");
  WG_EMU_REQUIRE(
      workspace_bytes >= algorithm.workspace_bytes && reinterpret_cast<uintptr_t>(workspace) % 256 == 0,
      "cuBLASLt: needs a workspace of %lu bytes aligned to 256, and has %zu at %p", algorithm.workspace_bytes,
      workspace_bytes, workspace);
  if (fault_for(problem) == Fault::overpromises && algorithm.place == 0) return CUBLAS_STATUS_NOT_SUPPORTED;
  const float skew = fault_for(problem) == Fault::miscomputes ? 1.125F : 1;
  // One long sum loses the most.
  const bool coarse = fault_for(problem) == Fault::rounds_coarsely;
  const GemmCall call = {problem,
                         skew * *static_cast<const float*>(alpha),
                         *static_cast<const float*>(beta),
                         a,
                         b,
                         c,
                         d,
                         coarse ? 1 : algorithm.parts,
                         algorithm.narrow_parts != 0,
                         coarse};
  use_operands(call, algorithm);
  note_operand(workspace, static_cast<int64_t>(workspace_bytes), 0);
  const auto run = [call, workspace, used = algorithm.workspace_bytes] {
    if (used > 0) std::memset(workspace, 0xff, used);
    call.compute();
    return true;
  };
  const int64_t flops = 2 * problem.depth() * problem.d.rows * problem.d.columns * problem.d.batch;
  const bool fp8 = problem.a.is_fp8();
  Operation operation = make_operation(fp8 ? "cuBLASLt GEMM in fp8" : "cuBLASLt GEMM", WorkKind::gemm, run,
                                       fp8 ? flops / 2 : flops);
  operation.flops = flops;
  submit(stream, std::move(operation));
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
}  // namespace wg::emu
