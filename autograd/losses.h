// Log-probabilities, and cross-entropy losses in fp32.
#pragma once

#include <widegrad/autograd/variable.h>
#include <widegrad/kernels/softmax.h>

namespace wg {

using kernels::kIgnoreTarget;

// These two keep x's dtype. An element of -infinity has probability 0. As in PyTorch, a row of nothing else
// has a logsumexp of -infinity, and NaN for its log_softmax and its gradients.

Variable log_softmax(const Variable& x, int dim = -1);
Variable logsumexp(const Variable& x, int dim, bool keep_dim = false);

enum class Reduction {
  mean,  ///< Over the targets that are not ignored; 0 if all are.
  sum,   ///< The one to use when a step has several micro-batches or ranks: divide once, by the step's count.
  none,  ///< One loss per target, shaped like the targets; 0 where one is ignored.
};

/// logits [..., classes] against int32 targets [...]. Negative targets are ignored. `options` are a soft cap
/// and a z-loss, as in `{.soft_cap = 30, .z_loss = 1e-4F}`.
Variable cross_entropy(const Variable& logits, const Tensor& targets, Reduction reduction = Reduction::mean,
                       const LogitOptions& options = {});

/// cross_entropy(linear(x, weight), targets), a chunk of rows at a time, so the whole logits never exist.
///
/// A mean or a sum is deferred: the backward pass has to form the logits anyway, and it fills in the loss as
/// it goes. Adding or subtracting scalars, and multiplying or dividing by constants, gives a result that is
/// deferred too, as in `loss + 0.01F * aux`. Reading one of them before the backward pass, or using it in any
/// other op, is correct but costs one more product with `weight`, and so does Reduction::none.
Variable linear_cross_entropy(const Variable& x, const Variable& weight, const Tensor& targets,
                              Reduction reduction = Reduction::mean, const LogitOptions& options = {});

/// The log-probability of each target under the logits linear(x, weight), which never exist whole. The result
/// is fp32 and shaped like the targets, with 0 where one is ignored.
Variable linear_log_probs(const Variable& x, const Variable& weight, const Tensor& targets,
                          float soft_cap = 0);

namespace detail {
/// linear_cross_entropy() with offsets[..., i] added to the logit of classes[i]. It is for a few classes.
Variable offset_cross_entropy(const Variable& x, const Variable& weight, const Variable& offsets,
                              const std::vector<int32_t>& classes, const Tensor& targets, Reduction reduction,
                              const LogitOptions& options);

/// The rows that linear_cross_entropy() takes at a time.
int64_t loss_chunk_rows(int64_t rows, int64_t classes, Device device);
}  // namespace detail

}  // namespace wg
