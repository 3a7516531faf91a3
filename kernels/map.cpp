#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/map.h>
#include <widegrad/kernels/reduce.h>

namespace wg::kernels::detail {
namespace {

Shape common_shape(std::span<const Tensor> inputs) {
  Shape shape;
  for (const Tensor& x : inputs) {
    check_floats("elementwise op", {inputs[0], x});
    shape = broadcast(shape, x.shape(), "elementwise op");
  }
  return shape;
}

}  // namespace

void prepare_map(const Sink& out, std::span<const Tensor> inputs,
                 const std::function<void(const Sink&, std::span<const Tensor>)>& run) {
  const Device device = check_floats("elementwise op", {out.tensor, inputs[0]});
  const Shape shape = broadcast(common_shape(inputs), out.tensor.shape(), "elementwise op");
  if (shape.numel() == 0) return write_nothing({out});

  const int64_t count = shape.numel();
  std::array<Tensor, cpu::kMaxMapInputs> flat;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor x = elementwise_input(inputs[i], out.tensor);
    flat[i] = x.numel() == 1 ? x.as_strided({count}, {0}) : contiguous(x.expand(shape)).view({count});
  }
  const bool reduces = out.tensor.numel() != count;
  const Sink whole = reduces ? Sink(Tensor::empty(shape, DType::fp32, device)) : out;
  const StagedSink staged(whole, {count});
  if (!shapes_only()) {
    const profile::Scope scope("elementwise", device);
    run(staged.sink(), std::span(flat).first(inputs.size()));
  }
  staged.commit();
  if (reduces) sum_into(out, whole.tensor);
}

Tensor allocate_map_result(std::span<const Tensor> inputs) {
  const Shape shape = common_shape(inputs);
  DType dtype = inputs[0].dtype();
  for (const Tensor& x : inputs) dtype = promote(dtype, x.dtype());
  return Tensor::empty(shape, dtype, inputs[0].device());
}

}  // namespace wg::kernels::detail
