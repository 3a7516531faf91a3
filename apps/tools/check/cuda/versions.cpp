#include <cuda_runtime_api.h>
#include <cudnn_graph.h>
#include <fmt/format.h>
#include <nccl.h>

#include <widegrad/apps/tools/check/versions.h>
#include <widegrad/core/error.h>
#include <widegrad/kernels/cuda/cublaslt_loader.h>
#include <widegrad/kernels/cutlass/gated_product.h>

namespace wg::check {

std::vector<Version> detail::cuda_versions() {
  const auto of_cuda = [](int code) { return fmt::format("{}.{}", code / 1000, code % 1000 / 10); };
  const auto of_library = [](size_t code) {
    return fmt::format("{}.{}.{}", code / 10000, code % 10000 / 100, code % 100);
  };
  int driver = 0, runtime = 0, nccl = 0;
  cudaDriverGetVersion(&driver);
  // With no driver to start on, the runtime may not even say its version.
  if (cudaRuntimeGetVersion(&runtime) != cudaSuccess) runtime = CUDART_VERSION;
  cudaGetLastError();
  ncclGetVersion(&nccl);
  std::string cublaslt;
  try {
    cublaslt = of_library(kernels::cuda::cublasLtGetVersion());
  } catch (const Error& error) {
    cublaslt = error.what();
  }
  const std::string cutlass = kernels::cuda::cutlass_version();
  return {{"NVIDIA driver", driver == 0 ? "none" : "for CUDA up to " + of_cuda(driver)},
          {"CUDA runtime", of_cuda(runtime)},
          {"cuBLASLt", cublaslt},
          {"cuDNN", of_library(cudnnGetVersion())},
          {"CUTLASS", cutlass.empty() ? "none, so gated_product checks only the kernels apart"
                                      : cutlass + ", for sm_90"},
          {"NCCL", of_library(nccl)}};
}

}  // namespace wg::check
