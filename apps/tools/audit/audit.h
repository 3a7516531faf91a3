// What a precision recipe does to the gradients of any model, parameter by parameter.
#pragma once

#include <widegrad/autograd/gradient_path.h>
#include <widegrad/nn/module.h>
#include <widegrad/optim/recipe.h>

namespace wg::train {

struct AuditOptions {
  optim::Recipe recipe;
  int64_t micro_batches = 1;
  double loss_weight = 1;  ///< Multiplies each micro-batch's loss, as 1 / targets does in training.
  double lr = 1e-4;        ///< The size of an update, which for AdamW is about the learning rate.
};

/// The shares are of the elements whose fp32 gradient is not zero.
struct ParameterAudit {
  std::string name;
  DType dtype = DType::fp32, grad_dtype = DType::fp32;
  double error = 0;                ///< The relative L2 distance of the gradient from the fp32 run's.
  double cosine = 1;               ///< Between the two.
  double underflow = 0;            ///< The share that is zero.
  double overflow = 0;             ///< The share that is not finite, at the first loss scale.
  double lost_updates = 0;         ///< The share that an update would leave as it is.
  double lost_without_master = 0;  ///< The same if only the weight itself were kept.
  GradientPath path;
};

struct AuditFinding {
  enum class Kind {
    narrow_op,
    narrow_gradient,
    overflow,
    underflow,
    lost_updates,
    unseen_ops,
    no_gradient,
    not_in_fp8
  };

  Kind kind;
  std::string text;  ///< What happens and what would help, in plain words.
  std::vector<std::string> parameters;
};

/// What each kind of rounding adds to the error of all gradients together. Independent errors add up in their
/// squares.
struct ErrorSources {
  double weights = 0;
  double residual = 0;       ///< The residual stream, and its gradient.
  double activations = 0;    ///< All others, with any products in fp8.
  double logits = 0;         ///< Of a LanguageModel. Another model's are among its activations.
  double micro_batches = 0;  ///< Storing the gradients, and summing them, in less than fp32.
};

struct Audit {
  AuditOptions options;
  double loss = 0, fp32_loss = 0;
  double error = 0;                        ///< Of all gradients together.
  double loss_scale = 1;                   ///< A dynamic one is halved until nothing overflows.
  std::vector<ParameterAudit> parameters;  ///< Those that are not frozen.
  std::vector<AuditFinding> findings;
  ErrorSources sources = {};
};

/// Sums the gradients of loss(0), loss(1) and so on, in fp32, under the recipe, and with parts of it,
/// each time with the same dropout. Call it before making an optimizer. The model gets its weights and
/// buffers back, and is left with no gradients and with fp8 and any wide residual stream off.
Audit audit(nn::Module& model, const std::function<Variable(int64_t micro_batch)>& loss,
            const AuditOptions& options = {});

}  // namespace wg::train
