#include <cmath>

#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/rotary.h>

namespace wg::kernels {
namespace {

/// Checks `args` against the packed shape and makes its tensors contiguous.
Rotary checked_rotary(const Rotary& args, const Tensor& packed) {
  check_floats("rotary", {packed, args.table}, {args.qkv, args.q_gain, args.k_gain});
  const Shape& shape = packed.shape();
  WG_REQUIRE(shape.rank() == 4 && args.heads > 0 && args.kv_heads >= 0 &&
                 shape[2] == args.heads + 2 * args.kv_heads && shape[3] % 2 == 0 && shape[3] <= INT32_MAX / 2,
             "rotary: needs [batch, T, {} + 2 * {} heads, an even head_dim], got {}", args.heads,
             args.kv_heads, shape);
  WG_REQUIRE(args.table.dtype() == DType::fp32, "rotary: the table must be fp32, got {}", args.table.dtype());
  WG_REQUIRE(args.q_gain.defined() == args.k_gain.defined(),
             "rotary: give gains for both q and k, or neither");
  WG_REQUIRE(args.kv_heads > 0 || !args.q_gain.defined(), "rotary: gains need q, k and v packed together");
  check_shape("rotary", "qkv", args.qkv, shape);
  const int64_t pairs = args.table.rank() > 0 ? args.table.size(-1) : 0;
  const Shape per_token = {shape[0], shape[1], 2, std::min(std::max<int64_t>(pairs, 1), shape[3] / 2)};
  WG_REQUIRE(args.table.shape() == per_token.without(0) || args.table.shape() == per_token,
             "rotary: the table has shape {}, but needs {}, or {} with a row for each token",
             args.table.shape(), per_token.without(0), per_token);
  check_shape("rotary", "the q gain", args.q_gain, {shape[3]});
  check_shape("rotary", "the k gain", args.k_gain, {shape[3]});
  Rotary dense = args;
  for (Tensor* x : {&dense.qkv, &dense.table, &dense.q_gain, &dense.k_gain}) *x = contiguous(*x);
  return dense;
}

}  // namespace

Tensor rotary_table(std::span<const double> frequencies, int64_t length, Device device, double scale) {
  const auto pairs = static_cast<int64_t>(frequencies.size());
  const Tensor table = Tensor::empty({length, 2, pairs});
  float* row = table.mutable_data<float>();
  for (int64_t position = 0; position < length; ++position, row += 2 * pairs) {
    for (int64_t i = 0; i < pairs; ++i) {
      const double angle = static_cast<double>(position) * frequencies[i];
      row[i] = static_cast<float>(scale * std::cos(angle));
      row[pairs + i] = static_cast<float>(scale * std::sin(angle));
    }
  }
  return table.to(device);
}

Tensor rotary(const Rotary& args) {
  const Rotary dense = checked_rotary(args, args.qkv);
  Tensor y = Tensor::empty_like(args.qkv);
  if (y.numel() > 0) WG_ON_DEVICE(y.device(), rotary, y, dense);
  return y;
}

void rotary_backward(const RotarySinks& grad, const Tensor& dy, const Rotary& args) {
  Rotary dense = checked_rotary(args, dy);
  const bool normed = args.q_gain.defined();
  const Device device = check_floats("rotary", {dy, normed ? args.qkv : dy},
                                     {grad.dqkv.tensor, grad.dq_gain.tensor, grad.dk_gain.tensor});
  WG_REQUIRE(normed || (!grad.dq_gain && !grad.dk_gain), "rotary: there are no gains to take gradients of");
  check_shape("rotary", "dqkv", grad.dqkv.tensor, dy.shape());
  check_shape("rotary", "dq_gain", grad.dq_gain.tensor, {dy.size(3)});
  check_shape("rotary", "dk_gain", grad.dk_gain.tensor, {dy.size(3)});
  if (dy.numel() == 0) return write_nothing({grad.dq_gain, grad.dk_gain});
  if (!normed) dense.qkv = {};

  const StagedSink dqkv(grad.dqkv ? grad.dqkv : Sink(Tensor::empty_like(dy))), dq(grad.dq_gain),
      dk(grad.dk_gain);
  const RotarySinks sinks{dqkv.sink(), dq.sink(), dk.sink()};
  WG_ON_DEVICE(device, rotary_backward, sinks, contiguous(dy), dense);
  for (const StagedSink* staged : {&dqkv, &dq, &dk}) staged->commit();
}

}  // namespace wg::kernels
