// cuBLASLt's functions, loaded on first use. Just loading that library takes 150 MB of resident memory, which
// a run on the CPU should not pay. Inside this namespace these objects stand in for the functions of the same
// name.
#pragma once

#include <atomic>

#include <cublasLt.h>

namespace wg::kernels::cuda {

/// Throws when the library or the function is missing.
void* find_cublaslt_function(const char* name);

template <class Function>
class LazyFunction {
 public:
  constexpr explicit LazyFunction(const char* name) : name_(name) {}

  /// Lets the object be called, or passed on, as the function would be.
  operator Function*() const {
    if (address_ == nullptr) address_ = reinterpret_cast<Function*>(find_cublaslt_function(name_));
    return address_;
  }

 private:
  const char* name_;
  mutable std::atomic<Function*> address_ = nullptr;
};

#define WG_LAZY_CUBLASLT(name) inline const LazyFunction<decltype(::name)> name(#name)
WG_LAZY_CUBLASLT(cublasLtCreate);
WG_LAZY_CUBLASLT(cublasLtGetStatusName);
WG_LAZY_CUBLASLT(cublasLtGetVersion);
WG_LAZY_CUBLASLT(cublasLtMatmul);
WG_LAZY_CUBLASLT(cublasLtMatmulAlgoGetHeuristic);
WG_LAZY_CUBLASLT(cublasLtMatmulDescCreate);
WG_LAZY_CUBLASLT(cublasLtMatmulDescDestroy);
WG_LAZY_CUBLASLT(cublasLtMatmulDescSetAttribute);
WG_LAZY_CUBLASLT(cublasLtMatmulPreferenceCreate);
WG_LAZY_CUBLASLT(cublasLtMatmulPreferenceDestroy);
WG_LAZY_CUBLASLT(cublasLtMatmulPreferenceSetAttribute);
WG_LAZY_CUBLASLT(cublasLtMatrixLayoutCreate);
WG_LAZY_CUBLASLT(cublasLtMatrixLayoutDestroy);
WG_LAZY_CUBLASLT(cublasLtMatrixLayoutSetAttribute);
#undef WG_LAZY_CUBLASLT

}  // namespace wg::kernels::cuda
