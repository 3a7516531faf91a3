// An activation and its gradient on one pack of columns, for every kernel that computes them.
#pragma once

#include <widegrad/kernels/activation.h>
#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/cuda/math.cuh>

namespace wg::kernels::cuda {

// GELU and SiLU are x * sigmoid(p(x)), since (1 + tanh(u)) / 2 is sigmoid(2u). SiLU's p is x itself.
template <Activation kKind>
struct Gate {
  static constexpr float kLinear = 1.595769122F, kCubic = kLinear * 0.044715F;
  static constexpr bool kGelu = kKind != Activation::swiglu;

  __device__ explicit Gate(float input)
      : x(input), sigmoid(fast_sigmoid(kGelu ? x * (kLinear + kCubic * (x * x)) : x)) {}
  __device__ float value() const { return x * sigmoid; }
  __device__ float slope() const {
    return sigmoid + sigmoid * (1 - sigmoid) * x * (kGelu ? kLinear + 3 * kCubic * (x * x) : 1);
  }

  float x, sigmoid;
};

/// An activation's inputs, or their gradients. One that is not gated has no values.
struct GatePacks {
  Pack gates, values;
};

template <Activation kKind>
__device__ __forceinline__ Pack activated(const GatePacks& x) {
  return make_pack(
      [&](int i) { return Gate<kKind>(x.gates[i]).value() * (is_gated(kKind) ? x.values[i] : 1); });
}

template <Activation kKind>
__device__ __forceinline__ GatePacks activation_gradient(const Pack& dy, const GatePacks& x) {
  GatePacks dx;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const Gate<kKind> gate(x.gates[i]);
    dx.gates[i] = dy[i] * gate.slope() * (is_gated(kKind) ? x.values[i] : 1);
    dx.values[i] = dy[i] * gate.value();
  }
  return dx;
}

/// choose(kind), with the kind as a constant.
template <class F>
auto with_activation(Activation kind, F choose) {
  if (kind == Activation::geglu) return choose(std::integral_constant<Activation, Activation::geglu>());
  return kind == Activation::gelu ? choose(std::integral_constant<Activation, Activation::gelu>())
                                  : choose(std::integral_constant<Activation, Activation::swiglu>());
}

}  // namespace wg::kernels::cuda
