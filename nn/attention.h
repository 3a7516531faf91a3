// Attention within a model: the context that a pass gives it, the standard layer, and RoPE.
#pragma once

#include <widegrad/nn/cache.h>
#include <widegrad/nn/gpt_config.h>
#include <widegrad/nn/layers.h>

namespace wg::nn {

/// Where in their sequences the T tokens of a forward pass are.
struct AttentionContext {
  int64_t start = 0;            ///< The first token's position. Above 0 only with a cache.
  Tensor rotary;                ///< Their T rows of the table that wg::rotary() takes, if the model has RoPE.
  LayerCache* cache = nullptr;  ///< If there is one, it remembers positions [0, start).
  Documents documents = {};     ///< If defined, a token sees only its own document. Never with a cache.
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

/// Children: "qkv", one projection whose rows are q, k, then v; "q_norm" and "k_norm" if configured; "out".
class CausalSelfAttention : public AttentionLayer {
 public:
  explicit CausalSelfAttention(const GptConfig& config);

  Variable forward(const Variable& x, const AttentionContext& context) override;
  bool supports_cache() const override { return true; }
  /// False for a subclass, whose forward() may mix positions in ways of its own, unless it overrides this.
  bool supports_documents() const override;
  std::string details() const override;

 private:
  Variable rotate(const Variable& qkv, const Tensor& table) const;

  GptConfig config_;
  Linear& qkv_;
  Norm* q_norm_;
  Norm* k_norm_;
  Linear& out_;
};

/// RoPE's cosines and sines, made on the device once and extended when a longer sequence comes.
class RotaryTable {
 public:
  explicit RotaryTable(std::vector<double> frequencies) : frequencies_(std::move(frequencies)) {}
  /// Pair i turns by theta^(-2i / head_dim) per position. To turn only the start of a head, give that size.
  RotaryTable(int64_t head_dim, double theta);

  /// The rows for positions [begin, end).
  Tensor rows(int64_t begin, int64_t end, Device device);

 private:
  std::vector<double> frequencies_;
  /// Each is at least twice as long as the one before, which stays because a captured graph may read it.
  std::vector<Tensor> tables_;
};

}  // namespace wg::nn
