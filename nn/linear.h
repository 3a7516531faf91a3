// Linear: the projection that every model is made of, its fusions, and the way to put another in its place.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include <widegrad/autograd/group_ops.h>
#include <widegrad/autograd/losses.h>
#include <widegrad/autograd/projection.h>
#include <widegrad/nn/token_rows.h>

namespace wg::nn {

/// GPT-2's standard deviation for new weights.
inline constexpr float kInitStddev = 0.02F;

struct LinearOptions {
  bool bias = true;
  Init init = Init::normal(kInitStddev);  ///< Of the weight. The bias starts at zero.
  std::vector<RowPart> parts = {};        ///< For several projections packed into one.
  /// Above 0, the weight is [stack, out, in]: a matrix for each expert, with no bias. See forward_grouped().
  int64_t stack = 0;
};

/// Given a projection's dotted name and the projection, makes the one to take its place, or null to keep it.
using LinearFactory = std::function<std::unique_ptr<Linear>(const std::string&, const Linear&)>;

/// How a Linear multiplies by its weight and adds its bias, in each of the ways in which it is run. This
/// class is the plain product. Internal: a program's own projection is a subclass of Linear.
class Product {
 public:
  virtual ~Product() = default;

  /// Terms are added to the result in place, so it has to be new, and the backward pass must not read it.
  virtual Variable forward(const Linear& layer, const Variable& x);
  virtual Variable forward_activate(const Linear& layer, Activation kind, const Variable& x);
  virtual Variable forward_cross_entropy(const Linear& layer, const Variable& x, const Tensor& targets,
                                         Reduction reduction, const LogitOptions& options);
  virtual Tensor forward_fp32(const Linear& layer, const Tensor& x);
  virtual Variable forward_grouped(const Linear& layer, const Variable& x, const Groups& groups);
  /// forward() as the ops of a block take it, if they can.
  virtual std::optional<wg::detail::Projection> projection(const Linear& layer);
  /// The layer that does the work.
  virtual const Linear& worker(const Linear& layer) const { return layer; }
  virtual bool is_fp8() const { return false; }
};

/// The term scale * B A dropout(x), for rows [begin, end) of a projection.
struct TermOptions {
  std::string prefix;  ///< Of its parameters' names, which end in "lora_a" and "lora_b".
  int64_t begin = 0, end = 0;
  int64_t rank = 1;
  float scale = 1;
  float dropout = 0;
};

/// x [..., in] to [..., out], with "weight" [out, in] and "bias" [out]: a product, plus any added terms. A
/// subclass need override only forward(): the other three ways to run it then go through that, unfused.
class Linear : public Layer {
 public:
  using Options = LinearOptions;

  Linear(int64_t in, int64_t out, const Options& options = {});
  /// Tied to another module's weight [out, in] and, if it is given, bias.
  explicit Linear(const Variable& weight, const Variable& bias = {});

  Variable forward(const Variable& x) override;
  /// activate(kind, forward(x))
  virtual Variable forward_activate(Activation kind, const Variable& x);
  /// forward(x) for a residual stream. If that is kept in fp32, so is a plain product's result.
  Variable forward_to_stream(const Variable& x);
  /// cross_entropy(forward(x), ...), without the whole logits.
  virtual Variable forward_cross_entropy(const Variable& x, const Tensor& targets, Reduction reduction,
                                         const LogitOptions& options);
  /// forward(x) for x [rows, in], with no gradient and not rounded to less than fp32.
  virtual Tensor forward_fp32(const Tensor& x);
  /// For a stack, which is run in no other way: grouped_linear(), in any fp8 and with any adapter.
  Variable forward_grouped(const Variable& x, const Groups& groups);
  std::string details() const override;

  /// The matrix that the layer multiplies by. That is the parameter itself or, with an adapter, a new sum
  /// through which the adapter learns. So a layer may read it in place of calling forward(), anew in each
  /// pass.
  Variable weight() const;
  /// The parameter, whatever is added to it.
  const Variable& base_weight() const { return weight_; }
  bool is_stack() const { return weight_.rank() == 3; }
  /// Undefined if there is none.
  const Variable& bias() const { return bias_; }

  // Internal, for use_fp8() and add_lora().
  const Product& product() const { return *product_; }
  void set_product(std::unique_ptr<Product> product);
  /// A [rank, in] and B [rows, rank] start in fp32, with A uniform within 1 / sqrt(in) and B zero, and
  /// multiply in the input's dtype. A stack has a pair for each matrix.
  void add_term(const TermOptions& options);
  bool has_terms() const { return !terms_.empty(); }
  /// For a head.
  void add_rows(std::unique_ptr<TokenRows> rows) { rows_ = &adopt_module(TokenRows::kName, std::move(rows)); }
  /// While this is off, the layer runs as it did before it had any terms or rows.
  void use_adapter(bool on) { adapted_ = on; }

  /// For the ops that fuse it with its neighbours. Nothing unless it is one rounded product and no more.
  std::optional<wg::detail::Projection> projection() const;
  bool is_subclass() const;
  /// Whether its product is all there is to it.
  bool is_plain() const { return !has_terms() && !is_subclass(); }
  /// Whether it is no subclass, and both sides of its weight are multiples of 16.
  bool suits_fp8() const;

 private:
  friend void replace_linears(Module& model, const LinearFactory& make);
  struct Term {
    TermOptions options;
    Variable a, b;
  };

  const TokenRows* rows() const { return adapted_ ? rows_ : nullptr; }
  std::span<const Term> terms() const { return std::span(terms_).first(adapted_ ? terms_.size() : 0); }
  Variable with_terms(const Variable& x, const std::function<Variable()>& product) const;

  Variable weight_, bias_;
  std::unique_ptr<Product> product_ = std::make_unique<Product>();
  std::vector<Term> terms_;
  const TokenRows* rows_ = nullptr;
  bool adapted_ = true;
  std::unique_ptr<Linear> replaced_;  // the layer around this one still holds a reference to that
};

/// Offers each Linear below `model` that is no stack to `make`, under a BuildScope with its dtype and device.
/// What that makes takes the old one's name and every call to it, and may tie its weights. Only a plain
/// Linear can be replaced. Do it before making an optimizer.
void replace_linears(Module& model, const LinearFactory& make);

}  // namespace wg::nn
