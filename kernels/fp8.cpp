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

}  // namespace

bool has_fp8(Device device) { return device.is_cpu() || device_info(device).compute_capability >= 89; }

Quantized quantize(Fp8 format, const Tensor& x, const QuantizeOptions& options) {
  const Device device = check_floats("quantize", {x}, {options.peaks});
  WG_REQUIRE(x.rank() == 2, "quantize: needs a matrix, got {}", x.shape());
  const Tensor scale = Tensor::empty({}, DType::fp32, device);
  const auto form = [&](bool wanted, int dim) {
    const Shape shape = {x.size(dim), round_up(x.size(1 - dim), kFp8Multiple)};
    return Fp8Matrix{format, wanted ? Tensor::empty(shape, DType::uint8, device) : Tensor(), scale};
  };
  Quantized out = {form(options.plain, 0), form(options.transposed, 1)};
  if (x.numel() == 0) {
    fill(scale, 1);
    return out;
  }
  const Tensor dense = contiguous(x), peak = Tensor::empty({}, DType::fp32, device);
  const bool given = options.peaks.defined() && options.peaks.numel() > 0;
  WG_ON_DEVICE(device, find_peak, peak, given ? contiguous(options.peaks) : dense);
  WG_ON_DEVICE(device, quantize, out, dense, peak);
  return out;
}

Tensor decode(const Fp8Matrix& x) {
  check_fp8_matrix("decode", x);
  Tensor values = Tensor::empty(x.codes.shape(), DType::bf16, x.codes.device());
  if (values.numel() > 0) WG_ON_DEVICE(values.device(), decode, values, x);
  return values;
}

void fp8_matmul_into(const Sink& out, const Fp8Matrix& a, const Fp8Matrix& b, const Tensor& bias) {
  constexpr std::string_view op = "fp8_matmul";
  check_fp8_matrix(op, a);
  check_fp8_matrix(op, b);
  const Device device = check_floats(op, {out.tensor, a.scale, b.scale}, {bias});
  const Shape shape = {a.codes.size(0), b.codes.size(0)};
  const int64_t depth = a.codes.size(1);
  WG_REQUIRE(b.codes.size(1) == depth, "{}: needs [m, k] and [n, k], got {} and {}", op, a.codes.shape(),
             b.codes.shape());
  WG_REQUIRE(a.format == Fp8::e4m3 || b.format == Fp8::e4m3, "{}: only one operand may be e5m2", op);
  check_shape(op, "the destination", out.tensor, shape);
  check_shape(op, "the bias", bias, {shape[1]});
  check_writable(op, out.tensor);

  if (shapes_only() && planned_device(device).is_cuda()) {
    shapes_only()->flops += 2.0 * double(shape.numel()) * double(depth);
    return;
  }
#if WG_WITH_CUDA
  if (device.is_cuda() && has_fp8(device) && shape.numel() * depth > 0) {
    const profile::Scope scope("gemm_fp8", device);
    if (cuda::gemm_fp8(out, a, b, bias)) return;
  }
#endif
  const Tensor sums = Tensor::empty(shape, DType::fp32, device);
  matmul_into(sums, decode(a), decode(b).t());
  const Tensor scale = binary(Binary::multiply, a.scale, b.scale);
  if (!bias.defined()) return binary_into(out, Binary::multiply, sums, scale);
  binary_into(out, Binary::add, binary(Binary::multiply, sums, scale), bias);
}

}  // namespace wg::kernels
