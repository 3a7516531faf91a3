#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/dispatch.h>

namespace wg::kernels {

void copy_into(const Sink& out, const Tensor& x) {
  check_writable("copy", out.tensor);
  WG_REQUIRE(x.defined() && x.device() == out.tensor.device() && broadcasts_to(x.shape(), out.tensor.shape()),
             "copy: {} does not fit {}; shapes must broadcast, and Tensor::to changes the device",
             describe(x), describe(out.tensor));
  if (out.accumulate) check_floats("copy", {out.tensor, x});
  if (out.tensor.numel() == 0) return;
  const Tensor source = elementwise_input(x, out.tensor);
  WG_ON_DEVICE(x.device(), copy, out, source.expand(out.tensor.shape()));
}

void fill(const Tensor& out, double value) {
  check_writable("fill", out);
  if (out.numel() > 0) WG_ON_DEVICE(out.device(), fill, out, value);
}

Tensor clone(const Tensor& x) {
  Tensor out = Tensor::empty_like(x);
  copy_into(out, x);
  if (const Tensor labels = x.labels(); labels.defined()) out.set_labels(clone(labels));
  return out;
}

Tensor contiguous(const Tensor& x) { return x.is_contiguous() ? x : clone(x); }

Tensor cast(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  Tensor out = Tensor::empty(x.shape(), dtype, x.device());
  copy_into(out, x);
  return out;
}

Tensor reshape(const Tensor& x, const Shape& shape) {
  return x.shape() == shape ? x : contiguous(x).view(shape);
}

}  // namespace wg::kernels
