// linear() with its three products in fp8: weights and activations in e4m3, and output gradients in e5m2. The
// weight's gradient still adds into its sink, in the sink's dtype.
#pragma once

#include <mutex>
#include <optional>

#include <widegrad/autograd/layer_ops.h>
#include <widegrad/kernels/fp8.h>

namespace wg {

/// Keeps a weight's fp8 forms for as long as the weight stays the same, so that a step makes them once.
class Fp8Weight {
 public:
  /// Undefined forms for a sharded weight, of which no copy may stay.
  kernels::Quantized forms(const Tensor& weight);

 private:
  std::mutex mutex_;
  kernels::Quantized forms_;
  Tensor source_;
  std::optional<WriteWatch> watch_;
  uint64_t epoch_ = 0;  // of CUDA graphs
};

/// One x @ weight transposed, and what its backward pass needs.
class Fp8Product {
 public:
  /// x is [..., in] and the weight [out, in].
  Fp8Product(const Variable& x, const Variable& weight, const Variable& bias, Fp8Weight& kept);

  /// [rows, out]. Call it once.
  Tensor take_result() { return std::move(result_); }
  /// dy is [rows, out], and `peaks` are as for quantize(). The sinks may be empty.
  void backward(const Sink& dx, const Sink& dweight, const Tensor& dy, const Tensor& peaks = {}) const;

 private:
  Tensor result_, weight_;
  kernels::Fp8Matrix x_transposed_, weight_transposed_;
};

Variable fp8_linear(const Variable& x, const Variable& weight, const Variable& bias, Fp8Weight& kept);

/// activate(kind, fp8_linear(...)), in which the activation finds the peaks that the products around it need.
Variable fp8_linear_activate(Activation kind, const Variable& x, const Variable& weight, const Variable& bias,
                             Fp8Weight& kept);

}  // namespace wg
