// Softmax and cross-entropy over the last dimension, in fp32 whatever the dtypes.
#pragma once

#include <string_view>

#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/sink.h>

namespace wg {

/// What cross-entropy does to keep logits small. 0 turns either off.
struct LogitOptions {
  /// Each logit becomes soft_cap * tanh(logit / soft_cap), in fp32. That includes logits of -infinity.
  float soft_cap = 0;
  /// Each target that counts adds z_loss * logsumexp(its capped logits)^2.
  float z_loss = 0;
};

}  // namespace wg

namespace wg::kernels {

/// Logits of -infinity get probability 0.
Tensor softmax(const Tensor& x);
/// dx (+)= y * (dy - sum(dy * y))
void softmax_backward(const Sink& dx, const Tensor& dy, const Tensor& y);

/// x - logsumexp(x). A row whose logsumexp is not finite is NaN.
Tensor log_softmax(const Tensor& x);
/// dx (+)= dy - softmax(x) * sum(dy). It starts from x, since a 16-bit result has lost most of the
/// probability.
void log_softmax_backward(const Sink& dx, const Tensor& dy, const Tensor& x);

/// log(sum(exp(x))), from [..., n] to [..., 1]. It is -infinity for n = 0.
Tensor logsumexp(const Tensor& x);
/// dx (+)= dy * softmax(x), for dy [..., 1].
void logsumexp_backward(const Sink& dx, const Tensor& dy, const Tensor& x);

/// A negative target takes no part in the loss. This is the one to use, and PyTorch's default.
inline constexpr int32_t kIgnoreTarget = -100;

struct CrossEntropy {
  /// [rows, classes], with stride(1) == 1. Rows may be padded; the padding is neither read nor written.
  Tensor logits;
  /// Contiguous int32 [rows]. One past the classes is refused on the CPU, and gives a NaN loss on a GPU.
  Tensor targets;
  /// Optional result: contiguous fp32 [rows], 0 where the target is ignored.
  Tensor losses;
  /// Optional result: scale times the gradient of each row's loss, which without options is softmax(logits) -
  /// onehot(target). 0 where the target is ignored. Laid out as logits may be, and may be the logits
  /// themselves.
  Sink dlogits;
  /// fp32 on the device: one element, or [rows]. Needed with dlogits.
  Tensor scale;
  LogitOptions options;
};

void cross_entropy(const CrossEntropy& args);

/// Refuses options that are negative or not finite.
void check_logit_options(std::string_view op, const LogitOptions& options);

// The softmax tensors are contiguous [rows, n], or [rows, 1] for logsumexp's y and dy; each has its own float
// dtype.
WG_BACKENDS(void softmax(const Tensor& y, const Tensor& x))
WG_BACKENDS(void softmax_backward(const Sink& dx, const Tensor& dy, const Tensor& y))
WG_BACKENDS(void log_softmax(const Tensor& y, const Tensor& x))
WG_BACKENDS(void log_softmax_backward(const Sink& dx, const Tensor& dy, const Tensor& x))
WG_BACKENDS(void logsumexp(const Tensor& y, const Tensor& x))
WG_BACKENDS(void logsumexp_backward(const Sink& dx, const Tensor& dy, const Tensor& x))
WG_BACKENDS(void cross_entropy(const CrossEntropy& args))

}  // namespace wg::kernels
