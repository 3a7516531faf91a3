#include <utility>

#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/along.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/reduce.h>

namespace wg::kernels {

void sum_into(const Sink& out, const Tensor& x, float scale) {
  const Device device = check_floats("sum", {x, out.tensor});
  WG_REQUIRE(broadcasts_to(out.tensor.shape(), x.shape()), "sum: cannot reduce shape {} to {}", x.shape(),
             out.tensor.shape());
  if (x.numel() == 0) return write_nothing({out});
  Tensor target = out.tensor;
  while (target.rank() < x.rank()) target = target.unsqueeze(0);
  if (target.shape() == x.shape()) {
    const Sink whole{target, out.accumulate};
    return scale == 1 ? copy_into(whole, x) : affine_into(whole, x, scale);
  }

  // Each pass sums the first run of dimensions that the sink lacks.
  Shape remaining = x.shape();
  int64_t outer = 1, n = 1;
  int dim = 0;
  for (; remaining[dim] == target.size(dim); ++dim) outer *= remaining[dim];
  for (; dim < x.rank() && target.size(dim) == 1; ++dim) n *= std::exchange(remaining[dim], 1);
  const int64_t inner = x.numel() / (outer * n);
  const Tensor input = (may_overlap(x, target) ? clone(x) : contiguous(x)).view({outer, n, inner});
  if (remaining == target.shape()) {
    const StagedSink staged(out, {outer, inner});
    WG_ON_DEVICE(device, sum, staged.sink(), input, scale);
    staged.commit();
  } else {
    const Tensor partial = Tensor::empty(remaining, DType::fp32, device);
    WG_ON_DEVICE(device, sum, partial.view({outer, inner}), input, 1);
    sum_into(out, partial, scale);
  }
}

void cumsum_into(const Sink& out, const Tensor& x, int dim, bool reverse) {
  const Tensor terms = floats_or_int32("cumsum", x);
  dim = check_dim("cumsum", x, dim);
  check_writable("cumsum", out.tensor);
  check_shape("cumsum", "the destination", out.tensor, x.shape());
  const bool floats = is_float(x.dtype());
  if (floats) check_floats("cumsum", {x, out.tensor});
  WG_REQUIRE(
      floats || (out.tensor.dtype() == DType::int32 && out.tensor.device() == x.device() && !out.accumulate),
      "cumsum: the sums of {} have to overwrite int32 on that device, got {}", describe(x),
      describe(out.tensor));
  if (x.numel() == 0) return;
  const Shape shape = {numel_between(x.shape(), 0, dim), x.size(dim),
                       numel_between(x.shape(), dim + 1, x.rank())};
  const Tensor input = (may_overlap(terms, out.tensor) ? clone(terms) : contiguous(terms)).view(shape);
  const bool direct = out.tensor.is_contiguous();
  const Tensor sums =
      direct ? out.tensor : Tensor::empty(x.shape(), floats ? DType::fp32 : DType::int32, x.device());
  WG_ON_DEVICE(x.device(), cumsum, Sink(sums.view(shape), direct && out.accumulate), input, reverse);
  if (!direct) copy_into(out, sums);
}

}  // namespace wg::kernels
