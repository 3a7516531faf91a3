#include <widegrad/kernels/dispatch.h>

namespace wg::kernels {

Device check_floats(std::string_view op, std::initializer_list<Tensor> required,
                    std::initializer_list<Tensor> optional) {
  const Tensor& first = *required.begin();
  const auto check = [&](const Tensor& x) {
    WG_REQUIRE(x.defined() && is_float(x.dtype()), "{}: needs fp32, bf16 or fp16, got {}", op, describe(x));
    WG_REQUIRE(x.device() == first.device(), "{}: needs its tensors on one device, got {} and {}", op,
               describe(first), describe(x));
  };
  for (const Tensor& x : required) check(x);
  for (const Tensor& x : optional) {
    if (x.defined()) check(x);
  }
  return first.device();
}

void check_shape(std::string_view op, std::string_view name, const Tensor& x, const Shape& shape) {
  WG_REQUIRE(!x.defined() || x.shape() == shape, "{}: {} has shape {}, but needs {}", op, name, x.shape(),
             shape);
}

void check_indices(std::string_view op, std::string_view name, const Tensor& indices, Device device,
                   int64_t lowest, int64_t count) {
  WG_REQUIRE(indices.defined() && indices.dtype() == DType::int32 && indices.device() == device,
             "{}: {} must be int32 on {}, got {}", op, name, device, describe(indices));
  if (device.is_cuda() || shapes_only()) return;
  const std::vector<int32_t> values = indices.to_vector<int32_t>();
  for (size_t i = 0; i < values.size(); ++i) {
    WG_REQUIRE(values[i] >= lowest && values[i] < count, "{}: element {} of the {} is {}, outside [0, {})",
               op, i, name, values[i], count);
  }
}

void write_nothing(std::initializer_list<Sink> sinks) {
  for (const Sink& sink : sinks) {
    if (sink && !sink.accumulate) fill(sink.tensor, 0);
  }
}

}  // namespace wg::kernels
