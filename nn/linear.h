// Linear: the projection that every model is made of, its fusions, and the way to put another in its place.
#pragma once

#include <functional>

#include <widegrad/autograd/layer_ops.h>
#include <widegrad/autograd/losses.h>
#include <widegrad/nn/module.h>

namespace wg::nn {

/// GPT-2's standard deviation for new weights.
inline constexpr float kInitStddev = 0.02F;

struct LinearOptions {
  bool bias = true;
  Init init = Init::normal(kInitStddev);  ///< Of the weight. The bias starts at zero.
  std::vector<RowPart> parts = {};        ///< For several projections packed into one.
};

class Linear;
/// Given a projection's dotted name and the projection, makes the one to take its place, or null to keep it.
using LinearFactory = std::function<std::unique_ptr<Linear>(const std::string&, const Linear&)>;

/// x [..., in] to [..., out], with "weight" [out, in] and "bias" [out]. A subclass need override only
/// forward(): the other three ways to run it then go through that, unfused.
class Linear : public Layer {
 public:
  using Options = LinearOptions;

  Linear(int64_t in, int64_t out, const Options& options = {});
  /// Tied to another module's weight [out, in] and, if it is given, bias.
  explicit Linear(const Variable& weight, const Variable& bias = {});

  Variable forward(const Variable& x) override;
  /// activate(kind, forward(x))
  virtual Variable forward_activate(Activation kind, const Variable& x);
  /// cross_entropy(forward(x), ...), without the whole logits.
  virtual Variable forward_cross_entropy(const Variable& x, const Tensor& targets, Reduction reduction,
                                         const LogitOptions& options);
  /// forward(x) for x [rows, in], with no gradient and not rounded to less than fp32.
  virtual Tensor forward_fp32(const Tensor& x);

  const Variable& weight() const { return successor_ ? successor_->weight() : weight_; }
  /// Undefined if there is none.
  const Variable& bias() const { return successor_ ? successor_->bias() : bias_; }

  /// Whether its weight and bias are all there is to it: it is no subclass, other than Fp8Linear.
  bool is_plain() const;

 protected:
  bool is_replaced() const { return successor_ != nullptr; }

 private:
  friend void replace_linears(Module& model, const LinearFactory& make);

  Variable weight_, bias_;
  Linear* successor_ = nullptr;
  std::unique_ptr<Module> predecessor_;  // the layer around it still holds a reference to that
};

/// Offers each Linear below `model` to `make`, under a BuildScope with its dtype and device. What that makes
/// takes the old one's name and every call to it, and may tie its weights. Only a plain Linear can be
/// replaced. Do it before making an optimizer.
void replace_linears(Module& model, const LinearFactory& make);

}  // namespace wg::nn
