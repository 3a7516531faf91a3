#include <typeinfo>
#include <utility>

#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/nn/fp8.h>

namespace wg::nn {

Linear::Linear(int64_t in, int64_t out, const Options& options) {
  WG_REQUIRE(in > 0 && out > 0, "Linear: sizes have to be positive, got {} in and {} out", in, out);
  weight_ = add_parameter("weight", {out, in}, options.init);
  weight_.set_row_parts(options.parts);
  if (!options.bias) return;
  bias_ = add_parameter("bias", {out}, Init::constant(0));
  bias_.set_row_parts(options.parts);
}

Linear::Linear(const Variable& weight, const Variable& bias) : weight_(tie_parameter("weight", weight)) {
  WG_REQUIRE(weight.rank() == 2, "Linear: a tied weight has to be [out, in], got {}", weight.shape());
  if (!bias.defined()) return;
  WG_REQUIRE(bias.shape() == Shape{weight.size(0)}, "Linear: a tied bias has to be [{}], got {}",
             weight.size(0), bias.shape());
  bias_ = tie_parameter("bias", bias);
}

bool Linear::is_plain() const {
  return typeid(*this) == typeid(Linear) || typeid(*this) == typeid(Fp8Linear);
}

Variable Linear::forward(const Variable& x) {
  return successor_ ? successor_->forward(x) : linear(x, weight_, bias_);
}

Variable Linear::forward_activate(Activation kind, const Variable& x) {
  if (successor_) return successor_->forward_activate(kind, x);
  return is_plain() ? linear_activate(kind, x, weight_, bias_) : activate(kind, forward(x));
}

Variable Linear::forward_cross_entropy(const Variable& x, const Tensor& targets, Reduction reduction,
                                       const LogitOptions& options) {
  if (successor_) return successor_->forward_cross_entropy(x, targets, reduction, options);
  if (!is_plain()) return cross_entropy(forward(x), targets, reduction, options);
  if (!bias_.defined()) return linear_cross_entropy(x, weight_, targets, reduction, options);
  // The bias becomes a column of the weight, which meets ones in x. Seven more of zeros keep the rows
  // aligned.
  const int64_t classes = weight_.size(0);
  const Variable ones = Variable(Tensor::zeros(x.shape().with(-1, 8), x.dtype(), x.device())) + 1;
  const Tensor padding = Tensor::zeros({classes, 7}, weight_.dtype(), weight_.device());
  return linear_cross_entropy(concat({x, ones}, -1),
                              concat({weight_, reshape(bias_, {classes, 1}), padding}, 1), targets, reduction,
                              options);
}

Tensor Linear::forward_fp32(const Tensor& x) {
  if (successor_) return successor_->forward_fp32(x);
  const NoGrad no_grad;
  if (!is_plain()) return kernels::cast(forward(x).value(), DType::fp32);
  Tensor y = Tensor::empty(x.shape().with(-1, weight_.size(0)), DType::fp32, x.device());
  kernels::matmul_into(y, x, weight_.value().t(), bias_.defined() ? bias_.value() : Tensor());
  return y;
}

void replace_linears(Module& model, const LinearFactory& make) {
  WG_REQUIRE(make, "replace_linears: the factory is empty");
  // All are made before any is put in, so that a refusal changes nothing.
  std::vector<std::pair<Module::Child*, std::unique_ptr<Linear>>> made;
  const std::function<void(Module&, const std::string&)> visit = [&](Module& parent,
                                                                     const std::string& prefix) {
    for (Module::Child& child : parent.children_) {
      const std::string name = prefix + child.name;
      const auto* const old = dynamic_cast<const Linear*>(child.module.get());
      if (old == nullptr) {
        visit(*child.module, name + ".");
        continue;
      }
      const BuildScope like_old({old->weight().dtype(), old->weight().device()});
      std::unique_ptr<Linear> other = make(name, *old);
      if (!other) continue;
      WG_REQUIRE(old->is_plain(),
                 "replace_linears: '{}' is a subclass of Linear, whose forward() would be lost", name);
      other->train(old->is_training());
      made.emplace_back(&child, std::move(other));
    }
  };
  visit(model, "");
  for (auto& [child, other] : made) {
    auto& old = static_cast<Linear&>(*child->module);
    old.successor_ = other.get();
    other->predecessor_ = std::move(child->module);
    child->module = std::move(other);
  }
}

}  // namespace wg::nn
