#include <widegrad/core/allocator.h>
#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/fp8.h>
#include <widegrad/kernels/matmul.h>

namespace wg::kernels {
namespace {

void check_fp8_matrix(std::string_view op, const Fp8Matrix& x) {
  const Tensor& codes = x.codes;
  WG_REQUIRE(codes.defined() && codes.dtype() == DType::uint8 && codes.rank() == 2 && codes.is_contiguous() &&
                 codes.size(1) % kFp8Multiple == 0 && x.scale.defined() && x.scale.dtype() == DType::fp32 &&
                 x.scale.rank() == 0 && x.scale.device() == codes.device(),
             "{}: needs a form that quantize() has made, got codes {} and a scale {}", op, describe(codes),
             describe(x.scale));
}

/// A peak is guessed from one row in so many, if there are enough rows for that to save anything.
constexpr int64_t kGuessStep = 16, kFewestRowsToGuess = 256;

/// The source as a backend takes it.
Fp8Source backend_source(Fp8 format, const Fp8Source& source, bool with_sums) {
  const Tensor x = contiguous(source.x), dy = contiguous(source.dy);
  if (!source.activation) return x;
  const Activation kind = *source.activation;
  const auto in_packs = [](const Tensor& each) {
    return !each.defined() || (each.dtype() == DType::bf16 &&
                               (shapes_only() || reinterpret_cast<uintptr_t>(each.bytes()) % 16 == 0));
  };
  if (planned_device(x.device()).is_cuda() && in_packs(x) && in_packs(dy) &&
      activated_shape(kind, x.shape())[1] % 8 == 0 && (format == Fp8::e5m2) == dy.defined() &&
      !(with_sums && is_gated(kind))) {
    return {x, kind, dy};
  }
  if (!dy.defined()) return activate(kind, x, DType::fp32);
  const Tensor dx = Tensor::empty(x.shape(), DType::fp32, x.device());
  activate_backward(kind, dx, {}, dy, x);
  return dx;
}

}  // namespace

bool has_fp8(Device device) { return device.is_cpu() || device_info(device).compute_capability >= 89; }

Quantized quantize(Fp8 format, const Fp8Source& source, const QuantizeOptions& options) {
  constexpr std::string_view op = "quantize";
  const Device device = check_floats(op, {source.x}, {source.dy, options.peak, options.sums.tensor});
  WG_REQUIRE(source.x.rank() == 2, "quantize: needs a matrix, got {}", source.x.shape());
  WG_REQUIRE(source.activation || !source.dy.defined(), "quantize: dy needs an activation");
  WG_REQUIRE(!source.activation || source.dy.defined() || !options.sums,
             "quantize: an activation gives no sums");
  const Shape shape = source.shape();
  if (source.activation)
    check_shape(op, "dy", source.dy, activated_shape(*source.activation, source.x.shape()));
  check_shape(op, "the peak", options.peak, {});
  check_shape(op, "the sums", options.sums.tensor, {shape[1]});
  const Tensor scale = Tensor::empty({}, DType::fp32, device);
  const auto form = [&](bool wanted, int dim) {
    const Shape padded = {shape[dim], round_up(shape[1 - dim], kFp8Multiple)};
    return Fp8Matrix{format, wanted ? Tensor::empty(padded, DType::uint8, device) : Tensor(), scale};
  };
  Quantized out = {form(options.plain, 0), form(options.transposed, 1)};
  if (shape.numel() == 0) {
    fill(scale, 1);
    write_nothing({options.sums});
    return out;
  }
  const Fp8Source dense = backend_source(format, source, bool(options.sums));
  Fp8Peak peak = {options.peak.defined() ? cast(options.peak, DType::fp32) : Tensor()};
  if (!peak.value.defined()) {
    const Tensor both = Tensor::zeros({2}, DType::fp32, device);
    const bool guesses = options.guess_peak && shape[0] >= kFewestRowsToGuess;
    peak = {both.select(0, 0)};
    // Each doubling takes an octave from the smallest values. e4m3 has 15 octaves, and e5m2 has 30.
    if (guesses) peak = {both.select(0, 0), format == Fp8::e4m3 ? 2.0F : 64.0F, both.select(0, 1)};
    WG_ON_DEVICE(device, raise_to_peak, peak.value, dense, guesses ? kGuessStep : 1);
  }
  const StagedSink sums(options.sums);
  WG_ON_DEVICE(device, quantize, out, dense, peak, sums.sink());
  sums.commit();
  return out;
}

Tensor find_peak(const Tensor& x) {
  const Device device = check_floats("find_peak", {x});
  WG_REQUIRE(x.rank() == 2, "find_peak: needs a matrix, got {}", x.shape());
  Tensor peak = Tensor::zeros({}, DType::fp32, device);
  if (x.numel() > 0) WG_ON_DEVICE(device, raise_to_peak, peak, Fp8Source(contiguous(x)), 1);
  return peak;
}

Fp8Matrix transposed(const Fp8Matrix& x) {
  check_fp8_matrix("transposed", x);
  const Shape shape = {x.codes.size(1), round_up(x.codes.size(0), kFp8Multiple)};
  const Tensor codes = Tensor::empty(shape, DType::uint8, x.codes.device());
  if (codes.numel() > 0) WG_ON_DEVICE(codes.device(), transpose_codes, codes, x.codes);
  return {x.format, codes, x.scale};
}

Tensor decode(const Fp8Matrix& x) {
  check_fp8_matrix("decode", x);
  Tensor values = Tensor::empty(x.codes.shape(), DType::bf16, x.codes.device());
  if (values.numel() > 0) WG_ON_DEVICE(values.device(), decode, values, x);
  return values;
}

void fp8_matmul_into(const Sink& out, const Fp8Matrix& a, const Fp8Matrix& b, const Tensor& bias,
                     const Tensor& addend) {
  constexpr std::string_view op = "fp8_matmul";
  check_fp8_matrix(op, a);
  check_fp8_matrix(op, b);
  const Device device = check_floats(op, {out.tensor, a.scale, b.scale}, {bias, addend});
  const Shape shape = {a.codes.size(0), b.codes.size(0)};
  const int64_t depth = a.codes.size(1);
  WG_REQUIRE(b.codes.size(1) == depth, "{}: needs [m, k] and [n, k], got {} and {}", op, a.codes.shape(),
             b.codes.shape());
  WG_REQUIRE(a.format == Fp8::e4m3 || b.format == Fp8::e4m3, "{}: only one operand may be e5m2", op);
  check_shape(op, "the destination", out.tensor, shape);
  check_shape(op, "the bias", bias, {shape[1]});
  check_shape(op, "the addend", addend, shape);
  check_writable(op, out.tensor);

  if (shapes_only() && planned_device(device).is_cuda()) {
    shapes_only()->flops += 2.0 * double(shape.numel()) * double(depth);
    return;
  }
#if WG_WITH_CUDA
  const bool addend_fits = !addend.defined() || (addend.dtype() == out.tensor.dtype() && !out.accumulate &&
                                                 !may_overlap(out.tensor, addend));
  if (device.is_cuda() && has_fp8(device) && addend_fits && shape.numel() * depth > 0) {
    const profile::Scope scope("gemm_fp8", device);
    if (cuda::gemm_fp8(out, a, b, bias, addend)) return;
  }
#endif
  const Tensor sums = Tensor::empty(shape, DType::fp32, device);
  matmul_into(sums, decode(a), decode(b).t());
  binary_into(sums, Binary::multiply, sums, binary(Binary::multiply, a.scale, b.scale));
  for (const Tensor& term : {bias, addend}) {
    if (term.defined()) copy_into({sums, true}, term);
  }
  copy_into(out, sums);
}

}  // namespace wg::kernels
