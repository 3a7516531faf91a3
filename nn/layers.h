// The basic layers, and the residual stream that joins them.
#pragma once

#include <widegrad/nn/linear.h>

namespace wg::nn {

/// int32 ids [...] to rows [..., width] of "weight" [count, width].
class Embedding : public Layer {
 public:
  Embedding(int64_t count, int64_t width, Init init = Init::normal(kInitStddev));

  Variable forward(const Variable& ids) override { return embedding(weight_, ids.value()); }
  const Variable& weight() const { return weight_; }

 private:
  Variable weight_;
};

/// A transformer's residual stream. `+=` only notes the branch: the next Norm adds it in the pass that
/// normalises, which saves a trip through memory.
class Residual {
 public:
  explicit Residual(Variable x) : sum_(std::move(x)) {}

  Residual& operator+=(const Variable& branch);
  /// The sum so far.
  const Variable& value();

 private:
  friend class Norm;
  Variable sum_, pending_;
};

/// Normalises the last dimension. If `affine`, it has a gain "weight" [width] and, for NormKind::layer, a
/// "bias".
class Norm : public Layer {
 public:
  Norm(NormKind kind, int64_t width, float epsilon, bool affine = true);

  Variable forward(const Variable& x) override;
  using Layer::operator();
  /// The norm of stream.value().
  Variable operator()(Residual& stream);

  const Variable& weight() const { return weight_; }
  const Variable& bias() const { return bias_; }
  float epsilon() const { return epsilon_; }
  std::string details() const override;

 private:
  NormKind kind_;
  float epsilon_;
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

/// wg::dropout() in training mode, and the identity otherwise.
class Dropout : public Layer {
 public:
  explicit Dropout(float probability);

  Variable forward(const Variable& x) override;
  std::string details() const override;

 private:
  float probability_;
};

}  // namespace wg::nn
