#include <cmath>
#include <typeinfo>
#include <utility>

#include <fmt/ranges.h>

#include <widegrad/autograd/leaves.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/fp8.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/kernels/random.h>
#include <widegrad/nn/linear.h>

namespace wg::nn {
namespace {

/// The product of a Linear that has been replaced: it is all that the replacement does.
class Replacement final : public Product {
 public:
  explicit Replacement(Linear& other) : other_(other) {}

  Variable forward(const Linear& /*layer*/, const Variable& x) override { return other_.forward(x); }
  Variable forward_activate(const Linear& /*layer*/, Activation kind, const Variable& x) override {
    return other_.forward_activate(kind, x);
  }
  Variable forward_cross_entropy(const Linear& /*layer*/, const Variable& x, const Tensor& targets,
                                 Reduction reduction, const LogitOptions& options) override {
    return other_.forward_cross_entropy(x, targets, reduction, options);
  }
  Tensor forward_fp32(const Linear& /*layer*/, const Tensor& x) override { return other_.forward_fp32(x); }
  std::optional<wg::detail::Projection> projection(const Linear& /*layer*/) override { return {}; }
  const Linear& worker(const Linear& /*layer*/) const override { return other_; }

 private:
  Linear& other_;
};

/// `part` as [begin, begin + its size) of a dimension that has `size`, among zeros.
Variable among_zeros(const Variable& part, int dim, int64_t begin, int64_t size) {
  if (part.size(dim) == size) return part;
  const auto zeros = [&](int64_t count) {
    return Tensor::zeros(part.shape().with(dim, count), part.dtype(), part.device());
  };
  return concat({zeros(begin), part, zeros(size - begin - part.size(dim))}, dim);
}

/// An MLP's products have the largest values in a model, so with the stream in fp32 most error is theirs.
Sums sums_of(const Linear& layer) {
  const Variable& weight = layer.base_weight();
  return wg::detail::wide_stream(weight) && weight.dtype() != DType::fp32 ? Sums::unrounded : Sums::rounded;
}

/// An adapter's factor, as it is multiplied.
Variable factor_for(const Variable& factor, const Variable& x) {
  return cast(factor, factor.kept_dtype().value_or(x.dtype()));
}

/// A weight with a dtype of its own widens its own product, and not the layers after it.
Variable like_input(const Variable& y, const Variable& x, const Variable& weight) {
  return weight.kept_dtype() ? cast(y, x.dtype()) : y;
}

/// A mask belongs to a choice's place in the batch, and not to the row that it has been sorted into.
Variable grouped_dropout(const Variable& x, const Groups& groups, float probability) {
  if (probability == 0) return x;
  const Tensor& slots = groups.slots();
  const Variable by_token =
      reshape(index_select(x, 0, slots.view({-1})), slots.shape().inserted(-1, x.size(1)));
  return index_add(Tensor::zeros(x.shape(), x.dtype(), x.device()), 0, slots.view({-1}),
                   reshape(dropout(by_token, probability), {-1, x.size(1)}));
}

}  // namespace

Variable Product::forward(const Linear& layer, const Variable& x) {
  return linear(x, layer.base_weight(), layer.bias());
}

Variable Product::forward_activate(const Linear& layer, Activation kind, const Variable& x) {
  return linear_activate(kind, x, layer.base_weight(), layer.bias(), sums_of(layer));
}

std::optional<wg::detail::Projection> Product::projection(const Linear& layer) {
  if (sums_of(layer) == Sums::unrounded) return {};
  return {{layer.base_weight(), layer.bias()}};
}

Variable Product::forward_cross_entropy(const Linear& layer, const Variable& x, const Tensor& targets,
                                        Reduction reduction, const LogitOptions& options) {
  const Variable& weight = layer.base_weight();
  if (!layer.bias().defined()) return linear_cross_entropy(x, weight, targets, reduction, options);
  // The bias becomes a column of the weight, which meets ones in x. Seven more of zeros keep the rows
  // aligned.
  const int64_t classes = weight.size(0);
  const Variable ones = Variable(Tensor::zeros(x.shape().with(-1, 8), x.dtype(), x.device())) + 1;
  const Tensor padding = Tensor::zeros({classes, 7}, weight.dtype(), weight.device());
  return linear_cross_entropy(concat({x, ones}, -1),
                              concat({weight, reshape(layer.bias(), {classes, 1}), padding}, 1), targets,
                              reduction, options);
}

Tensor Product::forward_fp32(const Linear& layer, const Tensor& x) {
  Tensor y = Tensor::empty(x.shape().with(-1, layer.base_weight().size(0)), DType::fp32, x.device());
  kernels::matmul_into(y, x, layer.base_weight().value().t(),
                       layer.bias().defined() ? layer.bias().value() : Tensor());
  return y;
}

Variable Product::forward_grouped(const Linear& layer, const Variable& x, const Groups& groups) {
  return grouped_linear(x, layer.base_weight(), groups);
}

Linear::Linear(int64_t in, int64_t out, const Options& options) {
  WG_REQUIRE(in > 0 && out > 0, "Linear: sizes have to be positive, got {} in and {} out", in, out);
  WG_REQUIRE(options.stack == 0 || (options.stack > 0 && !options.bias),
             "Linear: a stack needs a positive size and .bias = false, got a size of {}", options.stack);
  weight_ = add_parameter("weight", options.stack > 0 ? Shape{options.stack, out, in} : Shape{out, in},
                          options.init);
  weight_.set_row_parts(options.parts);
  if (suits_fp8()) wg::detail::fp8_use(weight_) = wg::detail::Fp8Use::off;
  if (!options.bias) return;
  bias_ = add_parameter("bias", {out}, Init::constant(0));
  bias_.set_row_parts(options.parts);
}

Linear::Linear(const Variable& weight, const Variable& bias) : weight_(tie_parameter("weight", weight)) {
  WG_REQUIRE(weight.rank() == 2, "Linear: a tied weight has to be [out, in], got {}", weight.shape());
  if (suits_fp8()) wg::detail::fp8_use(weight_) = wg::detail::Fp8Use::off;
  if (!bias.defined()) return;
  WG_REQUIRE(bias.shape() == Shape{weight.size(0)}, "Linear: a tied bias has to be [{}], got {}",
             weight.size(0), bias.shape());
  bias_ = tie_parameter("bias", bias);
}

// The language has no other way to tell whether forward() may have been overridden.
bool Linear::is_subclass() const { return typeid(*this) != typeid(Linear); }

bool Linear::suits_fp8() const {
  return !is_subclass() && weight_.size(-2) % kernels::kFp8Multiple == 0 &&
         weight_.size(-1) % kernels::kFp8Multiple == 0;
}

std::optional<wg::detail::Projection> Linear::projection() const {
  // A fusion rounds in other places, so it is left out while an adapter is off too: DPO compares the two.
  if (!is_plain() || rows_ != nullptr || weight_.kept_dtype()) return {};
  return product_->projection(*this);
}

void Linear::set_product(std::unique_ptr<Product> product) {
  WG_REQUIRE(product != nullptr, "Linear: the product is null");
  product_ = std::move(product);
}

void Linear::add_term(const TermOptions& options) {
  // An optimizer's masters then start unrounded, whatever the weight's dtype.
  const BuildScope wide({.dtype = DType::fp32, .device = weight_.device(), .initialize = true});
  const int64_t in = weight_.size(-1);
  const float bound = 1 / std::sqrt(static_cast<float>(in));
  const Variable a = add_parameter(options.prefix + "lora_a", weight_.shape().with(-2, options.rank), {});
  kernels::fill_uniform(a.value(), next_random_key(), -bound, bound);
  const Variable b =
      add_parameter(options.prefix + "lora_b",
                    weight_.shape().with(-2, options.end - options.begin).with(-1, options.rank), {});
  wg::detail::fp8_use(a) = wg::detail::fp8_use(weight_);  // the optimizer may not be given a frozen weight
  terms_.push_back({options, a, b});
}

Variable Linear::with_terms(const Variable& x, const std::function<Variable()>& product) const {
  std::vector<wg::detail::LowRankTerm> added;
  for (const auto& [options, a, b] : terms()) {
    const Variable low =
        linear(dropout(x, is_training() ? options.dropout : 0), factor_for(a, x)) * options.scale;
    added.push_back({low, factor_for(b, x), options.begin});
  }
  const Variable y = product();
  if (rows() != nullptr) return rows_->add_offsets(y, x, weight_);
  return added.empty() ? y : wg::detail::add_terms(y, added);
}

Variable Linear::forward(const Variable& x) {
  return like_input(with_terms(x, [&] { return product_->forward(*this, x); }), x, weight_);
}

Variable Linear::forward_to_stream(const Variable& x) {
  const Product& own = *product_;
  if (sums_of(*this) == Sums::rounded || is_subclass() || typeid(own) != typeid(Product)) return (*this)(x);
  return with_terms(x, [&] { return linear(x, weight_, bias_, Sums::unrounded); });
}

Variable Linear::forward_grouped(const Variable& x, const Groups& groups) {
  WG_REQUIRE(is_stack(), "Linear: forward_grouped() is for a stack, and this has a weight {}",
             weight_.shape());
  Variable y = product_->forward_grouped(*this, x, groups);
  for (const auto& [options, a, b] : terms()) {
    const Variable kept = grouped_dropout(x, groups, is_training() ? options.dropout : 0);
    const Variable low = grouped_linear(kept, factor_for(a, x), groups) * options.scale;
    y = y + among_zeros(cast(grouped_linear(low, factor_for(b, x), groups), y.dtype()), 1, options.begin,
                        y.size(1));
  }
  return like_input(y, x, weight_);
}

Variable Linear::weight() const {
  const Linear& layer = product_->worker(*this);
  if (rows() != nullptr) return rows_->merged(weight_);
  if (layer.terms().empty()) return weight_;
  Variable sum = cast(weight_, DType::fp32);
  for (const auto& [options, a, b] : layer.terms_) {
    const Variable change = matmul(cast(b, DType::fp32) * options.scale, cast(a, DType::fp32));
    sum = sum + among_zeros(change, -2, options.begin, weight_.size(-2));
  }
  return cast(sum, weight_.dtype());
}

Variable Linear::forward_activate(Activation kind, const Variable& x) {
  return is_plain() ? like_input(product_->forward_activate(*this, kind, x), x, weight_)
                    : activate(kind, forward(x));
}

Variable Linear::forward_cross_entropy(const Variable& x, const Tensor& targets, Reduction reduction,
                                       const LogitOptions& options) {
  if (rows() != nullptr && !bias_.defined()) {
    return wg::detail::offset_cross_entropy(x, weight_, rows_->offsets(x, weight_), rows_->ids(), targets,
                                            reduction, options);
  }
  return is_plain() && rows() == nullptr
             ? product_->forward_cross_entropy(*this, x, targets, reduction, options)
             : cross_entropy(forward(x), targets, reduction, options);
}

Tensor Linear::forward_fp32(const Tensor& x) {
  const NoGrad no_grad;
  if (!is_plain()) return kernels::cast(forward(x).value(), DType::fp32);
  const Tensor y = product_->forward_fp32(*this, x);
  return rows() != nullptr ? rows_->add_offsets(y, x, weight_).value() : y;
}

std::string Linear::details() const {
  std::vector<std::string> parts(product_->is_fp8() ? 1 : 0, "fp8");
  if (has_terms())
    parts.push_back(
        fmt::format("LoRA with scale {}, dropout {}", terms_[0].options.scale, terms_[0].options.dropout));
  return fmt::to_string(fmt::join(parts, ", "));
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
      if (old->is_stack()) continue;
      const BuildScope like_old(
          {.dtype = old->weight_.dtype(), .device = old->weight_.device(), .initialize = true});
      const NoGrad no_grad;  // so that the weight() of one with an adapter can be tied, and refused below
      std::unique_ptr<Linear> other = make(name, *old);
      if (!other) continue;
      WG_REQUIRE(old->is_plain(), "replace_linears: '{}' {} would be lost", name,
                 old->has_terms() ? "has an adapter, which" : "is a subclass of Linear, whose forward()");
      other->train(old->is_training());
      made.emplace_back(&child, std::move(other));
    }
  };
  visit(model, "");
  for (auto& [child, other] : made) {
    other->replaced_.reset(static_cast<Linear*>(child->module.release()));
    for (Linear* old = other->replaced_.get(); old != nullptr; old = old->replaced_.get()) {
      old->weight_ = other->weight_;
      old->bias_ = other->bias_;
      old->product_ = std::make_unique<Replacement>(*other);
    }
    child->module = std::move(other);
  }
}

}  // namespace wg::nn
