// Attention within a model: the context that a pass gives it, and the standard layer.
#pragma once

#include <widegrad/nn/cache.h>
#include <widegrad/nn/layers.h>
#include <widegrad/nn/rope.h>

namespace wg::nn {

/// Where in their sequences the T tokens of a forward pass are.
struct AttentionContext {
  int64_t start = 0;            ///< The first token's position. Above 0 only with a cache.
  Tensor rotary;                ///< Their T rows of the table that wg::rotary() takes, if the model has RoPE.
  LayerCache* cache = nullptr;  ///< If there is one, it remembers positions [0, start).
  Documents documents = {};     ///< If defined, a token sees only its own document. Never with a cache.

  /// int32 [T], or with documents [batch, T]: the position of each token of x [batch, T, ...].
  Tensor positions(const Variable& x) const;
};

struct AttendOptions {
  int64_t window = 0;               ///< A token sees this many, itself included; 0 for all.
  std::optional<float> scale = {};  ///< Of q.k; the default is 1 / sqrt(head_dim).
};

/// Causal wg::attention() that honours the context's cache and documents. It does not rotate.
Variable attend(const Variable& q, const Variable& k, const Variable& v, const AttentionContext& context,
                const AttendOptions& options = {});
/// The same on a packed projection.
Variable attend(const Variable& qkv, HeadLayout layout, const AttentionContext& context,
                const AttendOptions& options = {});

/// A layer that mixes positions: x [batch, T, width] to the same shape, each position seeing no later one.
class AttentionLayer : public Module {
 public:
  virtual Variable forward(const Variable& x, const AttentionContext& context) = 0;
  Variable operator()(const Variable& x, const AttentionContext& context = {}) { return forward(x, context); }

  /// Whether forward() honours the context's cache. If not, generation passes it whole sequences.
  virtual bool supports_cache() const { return false; }
  /// Whether forward() honours the context's documents. If not, packed documents are refused.
  virtual bool supports_documents() const { return false; }
};

struct AttentionOptions {
  int64_t width = 0, heads = 1;
  int64_t kv_heads = heads, head_dim = width / heads;
  bool qkv_bias = false, out_bias = false;
  bool rotary = true;                       ///< It turns q and k by the context's rows.
  std::optional<NormOptions> qk_norm = {};  ///< An RMSNorm of each q and k head, before they turn.
  AttendOptions attend = {};
  Init init = Init::normal(kInitStddev), out_init = init;
};

/// Children: "qkv", one projection whose rows are q, k, then v; any "q_norm" and "k_norm"; "out".
class CausalSelfAttention : public AttentionLayer {
 public:
  explicit CausalSelfAttention(const AttentionOptions& options) : CausalSelfAttention(options, 1) {}

  Variable forward(const Variable& x, const AttentionContext& context) override;
  /// stream += CausalSelfAttention::forward(norm(stream), context), in fewer passes through memory.
  void add_to_stream(Residual& stream, Norm& norm, const AttentionContext& context);
  bool supports_cache() const override { return true; }
  /// False for a subclass, whose forward() may mix positions in ways of its own, unless it overrides this.
  bool supports_documents() const override;
  std::string details() const override;

 protected:
  /// "qkv" has this many times the rows for each query head.
  CausalSelfAttention(const AttentionOptions& options, int64_t rows_per_query);
  /// From the result of "qkv" to what "out" reads: the norms, the rotation and attend().
  virtual Variable mix(Variable qkv, const AttentionContext& context);
  /// The q, the k and the v of such a result, each [batch, T, its rows].
  std::array<Variable, 3> parts_of(const Variable& qkv) const;
  const AttentionOptions& options() const { return options_; }

 private:
  /// All but "out".
  Variable attended(const Variable& x, const AttentionContext& context);

  AttentionOptions options_;
  Linear& qkv_;
  Norm *q_norm_, *k_norm_;
  Linear& out_;
};

}  // namespace wg::nn
