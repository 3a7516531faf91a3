#include <widegrad/kernels/convolution.h>
#include <widegrad/kernels/dispatch.h>

namespace wg::kernels {
namespace {

constexpr std::string_view kConvName = "causal_conv";

/// Checks the operands, and returns the weight as the backends take it.
Tensor checked_taps(const Tensor& x, const Tensor& weight, const Documents& documents) {
  const Device device = check_floats(kConvName, {x, weight});
  WG_REQUIRE(x.rank() == 3 && weight.rank() == 3 && weight.size(0) == x.size(2) && weight.size(1) == 1 &&
                 weight.size(2) > 0,
             "{}: needs x [batch, T, channels] and a weight [channels, 1, width], got {} and {}", kConvName,
             x.shape(), weight.shape());
  documents.require_for(kConvName, x);
  Tensor taps = Tensor::empty({weight.size(2), weight.size(0)}, DType::fp32, device);
  copy_into(taps, weight.select(1, 0).t());
  return taps;
}

}  // namespace

Tensor causal_conv(const Tensor& x, const Tensor& weight, const Documents& documents) {
  const Tensor taps = checked_taps(x, weight, documents);
  Tensor y = Tensor::empty_like(x);
  if (y.numel() > 0) WG_ON_DEVICE(x.device(), convolve, y, contiguous(x), taps, documents.positions(), false);
  return y;
}

void causal_conv_backward(const Sink& dx, const Sink& dweight, const Tensor& dy, const Tensor& x,
                          const Tensor& weight, const Documents& documents) {
  const Tensor taps = checked_taps(x, weight, documents);
  const Device device = check_floats(kConvName, {x, dy}, {dx.tensor, dweight.tensor});
  check_shape(kConvName, "dy", dy, x.shape());
  check_shape(kConvName, "dx", dx.tensor, x.shape());
  check_shape(kConvName, "dweight", dweight.tensor, weight.shape());
  if (x.numel() == 0) return write_nothing({dweight});
  const Tensor upstream = contiguous(dy);
  if (dx) {
    const StagedSink staged(dx);
    WG_ON_DEVICE(device, convolve, staged.sink(), upstream, taps, documents.positions(), true);
    staged.commit();
  }
  if (!dweight) return;
  const Tensor dtaps = Tensor::empty_like(taps);
  WG_ON_DEVICE(device, convolve_taps, dtaps, upstream, contiguous(x), documents.positions());
  copy_into(dweight, dtaps.t().unsqueeze(1));
}

}  // namespace wg::kernels
