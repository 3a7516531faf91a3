#include <widegrad/kernels/activation.h>
#include <widegrad/kernels/dispatch.h>

namespace wg::kernels {

Shape activated_shape(Activation kind, const Shape& shape) {
  WG_REQUIRE(shape.rank() >= 1, "{}: needs at least one dimension", activation_name(kind));
  if (!is_gated(kind)) return shape;
  WG_REQUIRE(shape[-1] % 2 == 0, "{}: the last dimension must be even, got {}", activation_name(kind), shape);
  return shape.with(-1, shape[-1] / 2);
}

Tensor activate(Activation kind, const Tensor& x, std::optional<DType> dtype) {
  const Device device = check_floats(activation_name(kind), {x});
  Tensor y = Tensor::empty(activated_shape(kind, x.shape()),
                           require_float("activate", dtype.value_or(x.dtype())), device);
  if (y.numel() > 0) WG_ON_DEVICE(device, activate, kind, dense_rows(y), dense_rows(x));
  return y;
}

void activate_backward(Activation kind, const Sink& dx, const Sink& dbias, const Tensor& dy,
                       const Tensor& x) {
  const std::string_view op = activation_name(kind);
  const Device device = check_floats(op, {x, dy, dx.tensor}, {dbias.tensor});
  check_shape(op, "dy", dy, activated_shape(kind, x.shape()));
  check_shape(op, "dx", dx.tensor, x.shape());
  check_shape(op, "dbias", dbias.tensor, {x.size(-1)});
  if (x.numel() == 0) return write_nothing({dbias});
  const StagedSink staged_dx(dx, rows_shape(x.shape())), staged_dbias(dbias);
  WG_ON_DEVICE(device, activate_backward, kind, staged_dx.sink(), staged_dbias.sink(), dense_rows(dy),
               dense_rows(x));
  staged_dx.commit();
  staged_dbias.commit();
}

}  // namespace wg::kernels
