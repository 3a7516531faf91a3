#include <widegrad/core/allocator.h>
#include <widegrad/kernels/cpu/simd.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/update.h>

namespace wg::kernels {

void square_chunks(const Tensor& squares, const Tensor& grads, const Tensor& chunks) {
  const Device device = check_floats("square_chunks", {squares, grads});
  check_shape("square_chunks", "chunks", chunks, {squares.numel(), sizeof(Chunk)});
  if (squares.numel() == 0) return;
  WG_ON_DEVICE(device, square_chunks, squares, grads, chunks);
}

void total_rows(const Tensor& totals, const Tensor& rows) {
  const Device device = check_floats("total_rows", {rows});
  check_shape("total_rows", "rows", rows, {rows.size(0), totals.numel()});
  if (rows.numel() == 0) return fill(totals, 0);
  WG_ON_DEVICE(device, total_rows, totals, rows);
}

void decide_step(const StepPolicy& policy, const Tensor& control, const Tensor& loss_scale,
                 const Tensor& squares) {
  const Device device = check_floats("decide_step", {loss_scale});
  check_shape("decide_step", "control", control, {sizeof(Control)});
  WG_ON_DEVICE(device, decide_step, policy, control, loss_scale, squares);
}

Tensor decode_moments(const Tensor& codes, const Tensor& scales) {
  const int64_t groups = ceil_div(codes.numel(), kMomentGroup);
  check_shape("decode_moments", "the scales", scales, {groups});
  std::vector<int8_t> padded = codes.to_vector<int8_t>();
  padded.resize(groups * kMomentGroup);
  const Tensor values = Tensor::empty({groups * kMomentGroup}, DType::fp32, Device::cpu());
  cpu::simd().decode_groups(values.mutable_data<float>(), padded.data(), scales.data<BFloat16>(), groups);
  return values.slice(0, 0, codes.numel());
}

}  // namespace wg::kernels
