// Convolutions and recurrences within a model, and the gated DeltaNet layer that is made of them.
#pragma once

#include <widegrad/autograd/recurrent_ops.h>
#include <widegrad/nn/attention.h>

namespace wg::nn {

/// causal_conv() that honours the context's cache and documents.
Variable convolve(const Variable& x, const Variable& weight, const AttentionContext& context);

/// delta_rule(), likewise.
Variable recur(const Variable& q, const Variable& k, const Variable& v, const Variable& g,
               const Variable& beta, const AttentionContext& context);

struct DeltaNetOptions {
  int64_t key_heads = 16, key_dim = 128;
  int64_t heads = key_heads, value_dim = key_dim;  ///< Of the values. `heads` is a multiple of `key_heads`.
  int64_t conv_width = 4;
  float epsilon = 1e-6F;  ///< Of the norm of each head's result.
  Init init = Init::normal(kInitStddev), out_init = init;
};

/// Linear attention as in Qwen3.5, in the place of a block's attention. Children: the projections "qkv", "z",
/// "b", "a" and "out", and "norm". Its own parameters are "conv.weight", "a_log" and "dt_bias".
class GatedDeltaNet : public AttentionLayer {
 public:
  using Options = DeltaNetOptions;

  explicit GatedDeltaNet(int64_t width, const Options& options = {});

  Variable forward(const Variable& x, const AttentionContext& context) override;
  bool supports_cache() const override { return true; }
  bool supports_documents() const override { return true; }
  std::string details() const override;

 private:
  Options options_;
  Variable conv_, a_log_, dt_bias_;
  Linear &qkv_, &z_, &b_, &a_;
  Norm& norm_;
  Linear& out_;
  // Gains that turn an RMS of 1 into a length of 1 for keys, and of 1 / sqrt(key_dim) for queries.
  const Tensor &key_gain_, &query_gain_;
};

}  // namespace wg::nn
