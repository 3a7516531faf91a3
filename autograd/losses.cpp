#include <limits>

#include <widegrad/autograd/deferred.h>
#include <widegrad/autograd/graph.h>
#include <widegrad/autograd/losses.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/core/allocator.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/kernels/reduce.h>
#include <widegrad/kernels/staged_sink.h>

namespace wg {
namespace {

using kernels::Binary;

/// Turns per-row losses into the op's result, and the gradient of that into the factor for each row's
/// gradient.
class LossReducer {
 public:
  LossReducer(const Tensor& targets, Reduction reduction)
      : shape_(reduction == Reduction::none ? targets.shape() : Shape()), device_(targets.device()) {
    if (reduction != Reduction::mean) return;
    // Counted on the device, so the host does not wait: clamping target + 1 to [0, 1] marks the kept ones.
    const Tensor one = Tensor::empty({}, DType::fp32, device_), count = Tensor::empty_like(one);
    kernels::fill(one, 1);
    const Tensor shifted = kernels::binary(Binary::add, kernels::cast(targets, DType::fp32), one);
    kernels::binary_into(count, Binary::minimum, kernels::unary(kernels::Unary::relu, shifted), one);
    count_ = kernels::binary(Binary::maximum, count, one);
  }

  Tensor empty_result() const { return Tensor::empty(shape_, DType::fp32, device_); }

  void reduce(const Tensor& loss, const Tensor& losses) const {
    kernels::sum_into(loss.view({loss.numel()}), losses);
    if (count_.defined()) kernels::binary_into(loss, Binary::divide, loss, count_);
  }

  /// [1], or [rows] for losses per token.
  Tensor row_scale(const Tensor& dloss) const {
    return (count_.defined() ? kernels::binary(Binary::divide, dloss, count_) : dloss).view({dloss.numel()});
  }

 private:
  Shape shape_;
  Device device_;
  Tensor count_;
};

Tensor flat_targets(const char* op, const Shape& rows, const Tensor& targets, Device device) {
  WG_REQUIRE(targets.defined() && rows.rank() >= 1 && targets.shape() == rows.without(-1) &&
                 targets.dtype() == DType::int32 && targets.device() == device,
             "{}: an input of shape {} needs one int32 target per row on {}, got {}", op, rows, device,
             describe(targets));
  return kernels::reshape(targets, {targets.numel()});
}

/// The LM head and its loss, over rows x [rows, width].
struct HeadLoss {
  Tensor x, weight, targets, loss;
  LossReducer reducer;
  LogitOptions options;
  Tensor offsets;  ///< If defined, [rows, k] to add to the logits of the k `offset_classes`.
  std::vector<int32_t> offset_classes;

  /// Writes the loss and, given its gradient, those of x, the weight and the offsets.
  void run(const Tensor& dloss = {}, const Sink& dx = {}, Sink dweight = {},
           const Sink& doffsets = {}) const {
    const Device device = x.device();
    const int64_t rows = x.size(0), classes = weight.size(0),
                  chunk = detail::loss_chunk_rows(rows, classes, planned_device(device));
    const Tensor scale = dloss.defined() ? reducer.row_scale(dloss) : Tensor();
    const Tensor losses = Tensor::empty({rows}, DType::fp32, device);

    // Tensor cores want multiples of 16 bytes, and 50,257 is odd. So the logits' rows are padded, and the few
    // classes past the last multiple of 8 get products of their own. The parameter itself needs no padding.
    const Tensor buffer =
        Tensor::empty({chunk, round_up(classes, 64)}, promote(x.dtype(), weight.dtype()), device);
    std::vector<std::pair<int64_t, int64_t>> parts = {{0, classes}};
    if (device.is_cuda() && classes > 8 && classes % 8 != 0)
      parts = {{0, classes / 8 * 8}, {classes / 8 * 8, classes}};

    for (int64_t begin = 0; begin < rows; begin += chunk) {
      const auto take = [&](const Tensor& all) { return all.slice(0, begin, std::min(begin + chunk, rows)); };
      const Tensor logits = buffer.slice(0, 0, take(x).size(0)).slice(1, 0, classes);
      for (const auto& [low, high] : parts) {
        kernels::matmul_into(logits.slice(1, low, high), take(x), weight.slice(0, low, high).t());
      }
      for (int64_t i = 0; i < std::ssize(offset_classes); ++i)
        kernels::copy_into({logits.select(1, offset_classes[i]), true}, take(offsets).select(1, i));
      kernels::cross_entropy({logits, take(targets), take(losses), scale.defined() ? logits : Tensor(),
                              scale.defined() && scale.numel() > 1 ? take(scale) : scale, options});
      for (int64_t i = 0; doffsets && i < std::ssize(offset_classes); ++i)
        kernels::copy_into({take(doffsets.tensor).select(1, i), doffsets.accumulate},
                           logits.select(1, offset_classes[i]));
      for (const auto& [low, high] : parts) {
        const Tensor dlogits = logits.slice(1, low, high);
        if (dx)
          kernels::matmul_into({take(dx.tensor), dx.accumulate || low > 0}, dlogits,
                               weight.slice(0, low, high));
        if (dweight)
          kernels::matmul_into({dweight.tensor.slice(0, low, high), dweight.accumulate}, dlogits.t(),
                               take(x));
      }
      dweight.accumulate = true;
    }
    reducer.reduce(loss, losses);
  }
};

Variable head_loss(const char* op, const Variable& x, const Variable& weight, const Tensor& targets,
                   Reduction reduction, const LogitOptions& options, const Variable& offsets = {},
                   const std::vector<int32_t>& offset_classes = {}) {
  detail::require_defined(op, {{"x", x}, {"the weight", weight}});
  const Tensor flat = flat_targets(op, x.shape(), targets, x.device());
  WG_REQUIRE(weight.rank() == 2 && weight.size(0) > 0 && weight.size(1) == x.size(-1),
             "{}: needs x [..., width] and weight [classes, width], got {} and {}", op, x.shape(),
             weight.shape());
  // The kernels would refuse these only in the middle of the backward pass.
  kernels::check_floats(op, {x.value(), weight.value()});
  kernels::check_indices(op, "targets", flat, x.device(), std::numeric_limits<int32_t>::min(),
                         weight.size(0));
  kernels::check_logit_options(op, options);

  const LossReducer reducer(targets, reduction);
  const Tensor loss = reducer.empty_result();
  const auto head = std::make_shared<const HeadLoss>(HeadLoss{
      kernels::reshape(x.value(), {flat.numel(), x.size(-1)}), weight.value(), flat,
      detail::Deferred::destination(loss), reducer, options,
      offsets.defined() ? kernels::reshape(offsets.value(), {flat.numel(), -1}) : Tensor(), offset_classes});
  const auto deferred = std::make_shared<detail::Deferred>(op, std::vector{head->x, head->weight, flat},
                                                           [head] { head->run(); });
  // Losses per token are there to be computed with, so waiting would save nothing.
  if (reduction == Reduction::none || !needs_grad({x, weight, offsets}) || detail::modes().anomaly)
    deferred->resolve();

  const auto backward = [head, deferred](const Tensor& dloss, Sinks& grad) {
    const kernels::StagedSink dx(grad[0], head->x.shape());
    const kernels::StagedSink doffsets(grad[3], head->offsets.defined() ? head->offsets.shape() : Shape());
    head->run(dloss, dx.sink(), grad[1], doffsets.sink());
    dx.commit();
    doffsets.commit();
    deferred->finish();
  };
  return detail::with_deferred(detail::as_mean(record(op, loss, {x, weight, targets, offsets}, backward),
                                               reduction == Reduction::mean),
                               deferred);
}

void check_dimension(const char* op, const Variable& x, int dim) {
  detail::require_defined(op, {{"x", x}});
  WG_REQUIRE(dim >= -x.rank() && dim < x.rank(), "{}: shape {} has no dimension {}", op, x.shape(), dim);
}

}  // namespace

Variable log_softmax(const Variable& x, int dim) {
  check_dimension("log_softmax", x, dim);
  if (x.shape().wrap(dim) != x.rank() - 1) return transpose(log_softmax(transpose(x, dim, -1)), dim, -1);
  return record(
      "log_softmax", kernels::log_softmax(x.value()), {x},
      [x = x.value()](const Tensor& dy, Sinks& grad) { kernels::log_softmax_backward(grad[0], dy, x); });
}

Variable logsumexp(const Variable& x, int dim, bool keep_dim) {
  check_dimension("logsumexp", x, dim);
  const Shape kept = x.shape().with(dim, 1);
  const auto swapped = [dim](const Tensor& tensor) { return tensor.transpose(dim, -1); };
  const Tensor y = swapped(kernels::logsumexp(swapped(x.value())));
  return record("logsumexp", kernels::reshape(y, keep_dim ? kept : kept.without(dim)), {x},
                [=, x = x.value()](const Tensor& dy, Sinks& grad) {
                  kernels::logsumexp_backward({swapped(grad[0].tensor), grad[0].accumulate},
                                              swapped(dy.view(kept)), swapped(x));
                });
}

Variable cross_entropy(const Variable& logits, const Tensor& targets, Reduction reduction,
                       const LogitOptions& options) {
  const Tensor flat = flat_targets("cross_entropy", logits.shape(), targets, logits.device());
  const Tensor rows = kernels::reshape(logits.value(), {flat.numel(), logits.size(-1)});
  const LossReducer reducer(targets, reduction);
  const Tensor losses = Tensor::empty(flat.shape(), DType::fp32, rows.device());
  const Tensor loss = reducer.empty_result();
  kernels::cross_entropy({.logits = rows, .targets = flat, .losses = losses, .options = options});
  reducer.reduce(loss, losses);
  const auto backward = [=](const Tensor& dloss, Sinks& grad) {
    const kernels::StagedSink dlogits(grad[0], rows.shape());
    kernels::cross_entropy({rows, flat, {}, dlogits.sink(), reducer.row_scale(dloss), options});
    dlogits.commit();
  };
  return detail::as_mean(record("cross_entropy", loss, {logits, targets}, backward),
                         reduction == Reduction::mean);
}

int64_t detail::loss_chunk_rows(int64_t rows, int64_t classes, Device device) {
  // Each chunk streams the weight and its gradient through memory once more, so chunks are few and equal.
  const int64_t budget = planned_device(device).is_cuda() ? int64_t{1} << 29 : int64_t{1} << 25;
  const int64_t chunks = std::max<int64_t>(ceil_div(rows * classes, budget), 1);
  return std::min(rows, round_up(ceil_div(rows, chunks), 64));
}

Variable linear_cross_entropy(const Variable& x, const Variable& weight, const Tensor& targets,
                              Reduction reduction, const LogitOptions& options) {
  return head_loss("linear_cross_entropy", x, weight, targets, reduction, options);
}

Variable detail::offset_cross_entropy(const Variable& x, const Variable& weight, const Variable& offsets,
                                      const std::vector<int32_t>& classes, const Tensor& targets,
                                      Reduction reduction, const LogitOptions& options) {
  return head_loss("linear_cross_entropy", x, weight, targets, reduction, options, offsets, classes);
}

Variable linear_log_probs(const Variable& x, const Variable& weight, const Tensor& targets, float soft_cap) {
  return -head_loss("linear_log_probs", x, weight, targets, Reduction::none, {.soft_cap = soft_cap});
}

}  // namespace wg
