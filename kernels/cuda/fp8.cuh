// Rounding a pack to fp8. A file that includes this is compiled for sm_89 too, which has the instruction.
#pragma once

#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/fp8_format.h>

namespace wg::kernels::cuda {

/// Two codes, the first in the low byte.
__device__ __forceinline__ uint32_t encode_pair(Fp8 format, float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890 && CUDART_VERSION >= 12010
  uint16_t pair;
  if (format == Fp8::e4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return uint32_t{fp8_encode(format, high)} << 8 | fp8_encode(format, low);
#endif
}

/// The codes of factor * x.
__device__ __forceinline__ uint2 encode_pack(Fp8 format, const Pack& x, float factor) {
  const auto pair = [&](int i) { return encode_pair(format, x[i] * factor, x[i + 1] * factor); };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

}  // namespace wg::kernels::cuda
