#include <cmath>
#include <limits>

#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/softmax.h>

namespace wg::kernels {

Tensor softmax(const Tensor& x) {
  const Device device = check_floats("softmax", {x});
  Tensor y = Tensor::empty_like(x);
  if (x.numel() > 0) WG_ON_DEVICE(device, softmax, dense_rows(y), dense_rows(x));
  return y;
}

void softmax_backward(const Sink& dx, const Tensor& dy, const Tensor& y) {
  const Device device = check_floats("softmax_backward", {y, dy, dx.tensor});
  check_shape("softmax_backward", "dy", dy, y.shape());
  check_shape("softmax_backward", "dx", dx.tensor, y.shape());
  if (y.numel() == 0) return;
  const StagedSink staged(dx, rows_shape(y.shape()));
  WG_ON_DEVICE(device, softmax_backward, staged.sink(), dense_rows(dy), dense_rows(y));
  staged.commit();
}

Tensor log_softmax(const Tensor& x) {
  const Device device = check_floats("log_softmax", {x});
  Tensor y = Tensor::empty_like(x);
  if (x.numel() > 0) WG_ON_DEVICE(device, log_softmax, dense_rows(y), dense_rows(x));
  return y;
}

void log_softmax_backward(const Sink& dx, const Tensor& dy, const Tensor& x) {
  const Device device = check_floats("log_softmax_backward", {x, dy, dx.tensor});
  check_shape("log_softmax_backward", "dy", dy, x.shape());
  check_shape("log_softmax_backward", "dx", dx.tensor, x.shape());
  if (x.numel() == 0) return;
  const StagedSink staged(dx, rows_shape(x.shape()));
  WG_ON_DEVICE(device, log_softmax_backward, staged.sink(), dense_rows(dy), dense_rows(x));
  staged.commit();
}

Tensor logsumexp(const Tensor& x) {
  const Device device = check_floats("logsumexp", {x});
  Tensor y = Tensor::empty(x.shape().with(-1, 1), x.dtype(), device);
  if (x.numel() > 0) {
    WG_ON_DEVICE(device, logsumexp, dense_rows(y), dense_rows(x));
  } else {
    fill(y, -HUGE_VAL);
  }
  return y;
}

void logsumexp_backward(const Sink& dx, const Tensor& dy, const Tensor& x) {
  const Device device = check_floats("logsumexp_backward", {x, dy, dx.tensor});
  check_shape("logsumexp_backward", "dy", dy, x.shape().with(-1, 1));
  check_shape("logsumexp_backward", "dx", dx.tensor, x.shape());
  if (x.numel() == 0) return;
  const StagedSink staged(dx, rows_shape(x.shape()));
  WG_ON_DEVICE(device, logsumexp_backward, staged.sink(), dense_rows(dy), dense_rows(x));
  staged.commit();
}

void check_logit_options(std::string_view op, const LogitOptions& options) {
  // A subnormal cap has no finite reciprocal.
  WG_REQUIRE(options.soft_cap == 0 || (options.soft_cap > 0 && std::isnormal(options.soft_cap)),
             "{}: soft_cap must be positive and finite, or 0 for none, got {}", op, options.soft_cap);
  WG_REQUIRE(options.z_loss >= 0 && std::isfinite(options.z_loss),
             "{}: z_loss must be positive and finite, or 0 for none, got {}", op, options.z_loss);
}

void cross_entropy(const CrossEntropy& args) {
  constexpr std::string_view op = "cross_entropy";
  const Tensor& logits = args.logits;
  const Device device = check_floats(op, {logits}, {args.losses, args.dlogits.tensor, args.scale});
  WG_REQUIRE(logits.rank() == 2 && logits.size(1) > 0, "{}: logits must be [rows, classes], got {}", op,
             logits.shape());
  const int64_t rows = logits.size(0), classes = logits.size(1);
  check_indices(op, "targets", args.targets, device, std::numeric_limits<int32_t>::min(), classes);
  check_shape(op, "targets", args.targets, {rows});
  check_shape(op, "losses", args.losses, {rows});
  check_shape(op, "dlogits", args.dlogits.tensor, logits.shape());
  WG_REQUIRE(!args.losses.defined() || (args.losses.dtype() == DType::fp32 && args.losses.is_contiguous()),
             "{}: losses must be contiguous fp32, got {}", op, describe(args.losses));
  WG_REQUIRE(!args.dlogits || (args.scale.defined() && args.scale.dtype() == DType::fp32 &&
                               (args.scale.numel() == 1 || args.scale.shape() == Shape{rows})),
             "{}: the scale must be one fp32 element, or one for each of {} rows, got {}", op, rows,
             describe(args.scale));
  check_logit_options(op, args.options);
  if (rows == 0) return;

  const auto has_dense_rows = [=](const Tensor& x) { return x.stride(1) == 1 && x.stride(0) >= classes; };
  CrossEntropy prepared = args;
  prepared.targets = contiguous(args.targets);
  if (args.dlogits) prepared.scale = contiguous(args.scale);
  if (!has_dense_rows(logits)) prepared.logits = dense_rows(logits);
  const bool staging = args.dlogits && !has_dense_rows(args.dlogits.tensor);
  const StagedSink staged(staging ? args.dlogits : Sink());
  if (staging) prepared.dlogits = staged.sink();
  WG_ON_DEVICE(device, cross_entropy, prepared);
  staged.commit();
}

}  // namespace wg::kernels
