// Gpt: a decoder-only transformer, and the blocks it is made of.
#pragma once

#include <functional>

#include <widegrad/nn/language_model.h>

namespace wg::nn {

/// How to build and run a Gpt. Unlike a GptConfig, none of it is stored with the weights.
struct GptOptions {
  // As in BuildOptions.
  DType dtype = build_options().dtype;
  Device device = build_options().device;
  bool initialize = build_options().initialize;

  float dropout = 0;       ///< On the embeddings and on each residual branch.
  bool recompute = false;  ///< Keeps only each block's input, and runs the block again in the backward pass.

  /// Your own layers in place of the standard ones. Each is called with the resolved config and the block's
  /// index, and may return null for the standard layer. An MLP treats each position on its own.
  std::function<std::unique_ptr<AttentionLayer>(const GptConfig&, int64_t)> make_attention;
  std::function<std::unique_ptr<Layer>(const GptConfig&, int64_t)> make_mlp;
};

/// Children: "up" and "down". With SwiGLU, the rows of "up" are the gate's and then the up projection's.
class Mlp : public Layer {
 public:
  explicit Mlp(const GptConfig& config);

  Variable forward(const Variable& x) override;
  std::string details() const override;

 private:
  GptConfig config_;
  Linear& up_;
  Linear& down_;
};

/// A pre-norm block. Children: "attention_norm", "attention", "mlp_norm", "mlp" and "dropout".
class Block : public Module {
 public:
  /// Of `options`, it takes the dropout and the two factories.
  explicit Block(const GptConfig& config, const GptOptions& options = {}, int64_t index = 0);

  Residual forward(Residual x, const AttentionContext& context = {});
  AttentionLayer& attention() const { return attention_; }
  Layer& mlp() const { return mlp_; }

 private:
  Norm& attention_norm_;
  AttentionLayer& attention_;
  Norm& mlp_norm_;
  Layer& mlp_;
  Dropout& dropout_;
};

/// Children: "token_embedding", "position_embedding" unless there is RoPE, "dropout", "blocks.N",
/// "final_norm" and "head".
class Gpt : public LanguageModel {
 public:
  explicit Gpt(const GptConfig& config, const GptOptions& options = {});

  /// Resolved.
  const GptConfig& config() const { return config_; }
  Block& block(int64_t index) const;
  /// None. It is final because a run's facts and an export describe a Gpt by its config alone.
  LogitOptions logit_options() const final { return {}; }
  /// Whether every block's attention does.
  bool supports_cache() const override;
  bool supports_documents() const override;
  std::string details() const override { return describe(config_); }

 private:
  Variable trunk(Pass& pass) final;

  GptConfig config_;
  std::optional<RotaryTable> rotary_;
  Embedding* token_embedding_ = nullptr;
  Embedding* position_embedding_ = nullptr;
  Dropout* dropout_ = nullptr;
  std::vector<Block*> blocks_;
  Norm* final_norm_ = nullptr;
};

}  // namespace wg::nn
