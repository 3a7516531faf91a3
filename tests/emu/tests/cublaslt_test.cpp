#include <cublasLt.h>

#include <widegrad/core/half.h>

#include "tests/emu/control.h"
#include "tests/emu/tests/fixture.h"

namespace wg::testing {
namespace {

/// D (2 x 2) = A^T B with A and B 3 x 2, which the tests bend one way at a time.
class CublasLt : public RawCuda {
 protected:
  CublasLt() {
    cublasLtCreate(&handle);
    cublasLtMatmulDescInit(&op, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    cublasLtMatmulPreferenceInit(&preference);
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{256});
  }
  ~CublasLt() override { cublasLtDestroy(handle); }

  static cublasLtMatrixLayoutOpaque_t layout(int rows, int columns, int ld, cudaDataType type = CUDA_R_32F) {
    cublasLtMatrixLayoutOpaque_t result;
    cublasLtMatrixLayoutInit(&result, type, rows, columns, ld);
    return result;
  }
  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    cublasLtMatmulDescSetAttribute(&op, attribute, &value, sizeof(T));
  }
  template <class T>
  void prefer(cublasLtMatmulPreferenceAttributes_t attribute, T value) {
    cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value);
  }
  void choose() {
    cublasLtMatmulAlgoGetHeuristic(handle, &op, &a_layout, &b_layout, &c_layout, &d_layout, &preference, 8,
                                   found, &count);
  }
  void multiply(int algorithm = 0, cudaStream_t on = nullptr) {
    const float alpha = 1;
    cublasLtMatmul(handle, &op, &alpha, a, &a_layout, b, &b_layout, &beta, d, &c_layout, d, &d_layout,
                   &found[algorithm].algo, workspace, workspace_bytes, on != nullptr ? on : stream);
  }

  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulDescOpaque_t op = {};
  cublasLtMatmulPreferenceOpaque_t preference = {};
  cublasLtMatrixLayoutOpaque_t a_layout = layout(3, 2, 3), b_layout = a_layout;
  cublasLtMatrixLayoutOpaque_t c_layout = layout(2, 2, 2), d_layout = c_layout;
  float *a = upload(Floats{1, 2, 3, 4, 5, 6, 0}), *b = upload(Floats{1, 0, 0, 1, 1, 1}), *d = fresh(4);
  float *workspace = fresh(64), beta = 0;
  size_t workspace_bytes = 256;
  cublasLtMatmulHeuristicResult_t found[8] = {};
  int count = 0;
};

TEST_F(CublasLt, EveryCandidateComputesTheProduct) {
  choose();
  ASSERT_GE(count, 3);
  for (int i = 0; i < count; ++i) {
    multiply(i);
    EXPECT_EQ(download(d, 4), (Floats{1, 4, 6, 15}));
  }
  beta = 1;
  multiply();
  EXPECT_EQ(download(d, 4), (Floats{2, 8, 12, 30}));
}

TEST_F(CublasLt, Fp8HasRulesOfItsOwnOnEachArchitecture) {
  set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, a);
  WG_EXPECT_VIOLATION("only fp8 takes a scale", choose());
  c_layout = d_layout = layout(16, 16, 16);
  a_layout = b_layout = layout(16, 16, 16, CUDA_R_8F_E5M2);
  WG_EXPECT_VIOLATION("at most one is e5m2", choose());
  a_layout = layout(16, 16, 24, CUDA_R_8F_E4M3);
  WG_EXPECT_VIOLATION("multiples of 16 bytes", choose());
  a_layout = layout(16, 16, 16, CUDA_R_8F_E4M3);
  const auto choose_on = [&](int architecture) {
    emu::settings().architecture = architecture;
    choose();
    emu::settings().architecture = 90;
  };
  WG_EXPECT_VIOLATION("sm_86 has no fp8", choose_on(86));
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_N);
  for (const int architecture : {89, 90, 120})
    WG_EXPECT_VIOLATION("needs A transposed", choose_on(architecture));
  choose_on(100);
  EXPECT_GT(count, 0);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t{8});
  WG_EXPECT_VIOLATION("alignment of 16", choose_on(100));
}

TEST_F(CublasLt, GeluEpilogueKeepsItsInput) {
  float* aux = fresh(10);
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_GELU_AUX_BIAS);
  set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, upload(Floats{0, -5}));
  set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, aux);
  set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, int64_t{2});
  WG_EXPECT_VIOLATION("multiples of 8", choose());
  set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, int64_t{8});
  choose();
  multiply();
  EXPECT_EQ(download(aux, 2), (Floats{1, -1}));
  EXPECT_EQ(download(aux + 8, 2), (Floats{6, 10}));
  EXPECT_NEAR(download(d, 4)[0], 0.841192, 1e-6);
  EXPECT_NEAR(download(d, 4)[1], -0.158808, 1e-6);
}

TEST_F(CublasLt, TheDefaultReductionMaskRoundsPartialSums) {
  // In four parts: 256 + 1, -256, 0, 0. The first does not fit bf16.
  std::vector<BFloat16> terms(8, BFloat16(0));
  terms[0] = BFloat16(256), terms[1] = BFloat16(1), terms[2] = BFloat16(-256);
  a = reinterpret_cast<float*>(upload(terms));
  b = reinterpret_cast<float*>(upload(std::vector(8, BFloat16(1))));
  a_layout = b_layout = layout(8, 1, 8, CUDA_R_16BF);
  c_layout = d_layout = layout(1, 1, 1, CUDA_R_16BF);
  const auto sum = [&] {
    choose();
    multiply();
    return static_cast<float>(download(reinterpret_cast<BFloat16*>(d), 1)[0]);
  };
  EXPECT_EQ(sum(), 0);
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  EXPECT_EQ(sum(), 1);
}

TEST_F(CublasLt, RefusesBadDescriptors) {
  WG_EXPECT_VIOLATION("shapes do not fit", set(CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_T), choose());
  WG_EXPECT_VIOLATION("less than its 3 rows", a_layout = layout(3, 2, 2), choose());
  WG_EXPECT_VIOLATION("A and B share one", a_layout = layout(3, 2, 3, CUDA_R_16BF), choose());
  WG_EXPECT_VIOLATION("takes 8 bytes, not 4", set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, 8));
  const int32_t two = 2;
  const auto batch = [&](cublasLtMatrixLayout_t matrix) {
    cublasLtMatrixLayoutSetAttribute(matrix, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &two, sizeof two);
  };
  WG_EXPECT_VIOLATION("batch counts differ", batch(&a_layout), choose());
  WG_EXPECT_VIOLATION("matrices of D overlap", batch(&d_layout), choose());
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  WG_EXPECT_VIOLATION("bias pointer is not set", choose());
  set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, b);
  WG_EXPECT_VIOLATION("type of D", set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, CUDA_R_16BF), choose());
}

TEST_F(CublasLt, HoldsACallToWhatTheHeuristicWasTold) {
  choose();
  WG_EXPECT_VIOLATION("A at .* lacks the alignment of 256", ++a, multiply());
  WG_EXPECT_VIOLATION("needs a workspace of 32 bytes", workspace_bytes = 16, multiply(1));
  WG_EXPECT_VIOLATION("chosen for other shapes", a_layout = layout(3, 2, 4), multiply());
  WG_EXPECT_VIOLATION("D overlaps B", d = b, multiply());
  WG_EXPECT_VIOLATION("different layouts", c_layout = layout(2, 2, 3), choose(), multiply());
  WG_EXPECT_VIOLATION("overrun", b = fresh(5), multiply());
  WG_EXPECT_VIOLATION("race", multiply(), d = fresh(4), multiply(0, side));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t{4});
  ++a;
  choose();
  multiply();
  EXPECT_EQ(download(d, 4), (Floats{2, 5, 9, 11}));
}

}  // namespace
}  // namespace wg::testing
