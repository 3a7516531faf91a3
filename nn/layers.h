// The basic layers, and the residual stream that joins them.
#pragma once

#include <array>

#include <widegrad/nn/linear.h>

namespace wg::nn {

/// int32 ids [...] to rows [..., width] of "weight" [count, width].
class Embedding : public Layer {
 public:
  Embedding(int64_t count, int64_t width, Init init = Init::normal(kInitStddev));

  Variable forward(const Variable& ids) override;
  /// The parameter, without any rows that an adapter has in its place.
  const Variable& weight() const { return weight_; }

  // Internal, as for a Linear.
  void add_rows(std::unique_ptr<TokenRows> rows) { rows_ = &adopt_module(TokenRows::kName, std::move(rows)); }
  bool has_rows() const { return adapted_ && rows_ != nullptr; }
  void use_adapter(bool on) { adapted_ = on; }

 private:
  Variable weight_;
  const TokenRows* rows_ = nullptr;
  bool adapted_ = true;
};

/// A transformer's residual stream. `+=` only notes the branch: the next Norm adds it in the pass that
/// normalises, which saves a trip through memory.
class Residual {
 public:
  /// Layers read the stream in x's dtype.
  explicit Residual(Variable x) : dtype_(x.defined() ? x.dtype() : DType::fp32), sum_(std::move(x)) {}

  Residual& operator+=(const Variable& branch);
  /// Internal: `+= branch({})`, or where a product can add the stream itself, the stream becomes
  /// branch(the sum so far).
  void add_product(const std::function<Variable(const Variable& residual)>& branch);
  /// The sum so far.
  const Variable& value();
  /// From here on, the sum and its gradient are in fp32. Under a recipe that asks for that, a Norm and a Pass
  /// call it.
  void widen();

 private:
  friend class Norm;
  friend class Pass;
  /// As wide as it is kept.
  const Variable& whole_sum();

  DType dtype_;
  Variable sum_, pending_, narrowed_;
};

/// Keeps the model's Residuals in fp32 and its Mlps' products unrounded, or not. An optimizer does this as
/// its recipe says, so it is for a model that is only run.
void use_wide_residual(const Module& model, bool on = true);

struct NormOptions {
  NormKind kind = NormKind::rms;
  float epsilon = 1e-6F;
  bool affine = true;
  bool offset = false;  ///< The gain is 1 + "weight", which starts at zero.
};

/// Normalises the last dimension. If `affine`, it has a gain "weight" [width] and, for NormKind::layer, a
/// "bias".
class Norm : public Layer {
 public:
  Norm(int64_t width, const NormOptions& options);
  Norm(NormKind kind, int64_t width, float epsilon, bool affine = true)
      : Norm(width, {kind, epsilon, affine}) {}

  Variable forward(const Variable& x) override;
  using Layer::operator();
  /// The norm of stream.value().
  Variable operator()(Residual& stream);
  /// The same for one projection to read. If that is in fp8, the norm writes 8 bits.
  Variable operator()(Residual& stream, const Linear& reader);

  const Variable& weight() const { return weight_; }
  const Variable& bias() const { return bias_; }
  /// The weight with any offset, which is added in fp32.
  Variable gain() const;
  float epsilon() const { return options_.epsilon; }
  std::string details() const override;

 private:
  Variable normalize(Residual& stream, bool for_fp8 = false) const;
  /// As wide as the recipe keeps it.
  Residual& widened(Residual& stream) const;

  NormOptions options_;
  Variable weight_, bias_;
};

class LayerNorm : public Norm {
 public:
  explicit LayerNorm(int64_t width, float epsilon = 1e-5F, bool affine = true)
      : Norm(NormKind::layer, width, epsilon, affine) {}
};

class RmsNorm : public Norm {
 public:
  explicit RmsNorm(int64_t width, float epsilon = 1e-6F, bool affine = true)
      : Norm(NormKind::rms, width, epsilon, affine) {}
};

/// The tanh form, as in GPT-2.
class Gelu : public Layer {
 public:
  Variable forward(const Variable& x) override { return gelu(x); }
};

struct MlpOptions {
  int64_t width = 0;
  int64_t hidden = 4 * width;  ///< After the activation.
  Activation activation = Activation::swiglu;
  bool bias = false;
  Init init = Init::normal(kInitStddev), down_init = init;
};

/// Children: "up" and "down". With a gated activation, the rows of "up" are the gate's and then as many more.
class Mlp : public Layer {
 public:
  /// With `stack`, it has that many matrices in each projection, and is run by forward_grouped().
  explicit Mlp(const MlpOptions& options, int64_t stack = 0);

  Variable forward(const Variable& x) override;
  Variable forward_grouped(const Variable& x, const Groups& groups);
  /// stream += Mlp::forward(norm(stream)), in fewer passes through memory.
  void add_to_stream(Residual& stream, Norm& norm);
  std::string details() const override;

 private:
  /// Both projections, if they can be one op.
  std::optional<std::array<wg::detail::Projection, 2>> projections() const;

  Activation activation_;
  Linear &up_, &down_;
};

/// wg::dropout() in training mode, and the identity otherwise.
class Dropout : public Layer {
 public:
  explicit Dropout(float probability);

  Variable forward(const Variable& x) override;
  bool is_identity() const { return !is_training() || probability_ == 0; }
  std::string details() const override;

 private:
  float probability_;
};

}  // namespace wg::nn
