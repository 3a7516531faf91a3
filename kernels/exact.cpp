#include <cmath>
#include <limits>

#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/exact.h>

namespace wg::kernels {

void exact_into(std::string_view name, const Tensor& out, Exact op, const ExactInput& a, const ExactInput& b,
                const ExactInput& c) {
  check_writable(name, out);
  std::array<ExactInput, 3> inputs = {a, b, c};
  for (ExactInput& input : inputs) {
    Tensor& x = input.tensor;
    if (!x.defined()) continue;
    WG_REQUIRE(x.dtype() != DType::int64, "{}: does not take int64; cast it to int32", name);
    WG_REQUIRE(x.device() == out.device(), "{}: needs its tensors on one device, got {} and {}", name,
               out.device(), describe(x));
    WG_REQUIRE(broadcasts_to(x.shape(), out.shape()), "{}: shape {} does not broadcast to {}", name,
               x.shape(), out.shape());
    x = elementwise_input(x, out);
    if (x.numel() != 1) x = contiguous(x.expand(out.shape()));
  }
  if (out.numel() == 0) return;
  const Tensor dense = out.is_contiguous() ? out : Tensor::empty_like(out);
  WG_ON_DEVICE(out.device(), exact, dense, op, inputs);
  if (!out.is_contiguous()) copy_into(out, dense);
}

double number_as(std::string_view name, DType dtype, double number) {
  return visit_dtype(dtype, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>) {
      using Limits = std::numeric_limits<T>;
      WG_REQUIRE(number == std::trunc(number) && number >= static_cast<double>(Limits::min()) &&
                     number < std::ldexp(1.0, Limits::digits),
                 "{}: {} cannot hold {}; cast the tensor to a float dtype", name, dtype, number);
    }
    return convert<double>(convert<T>(number));
  });
}

}  // namespace wg::kernels
