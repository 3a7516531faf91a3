// Gpt: a decoder-only transformer, and the blocks it is made of.
#pragma once

#include <widegrad/nn/language_model.h>

namespace wg::nn {

using GptOptions = ModelOptions;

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
  explicit Block(const GptConfig& config, const ModelOptions& options = {}, int64_t index = 0);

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
  explicit Gpt(const GptConfig& config, const ModelOptions& options = {});

  /// Resolved.
  const GptConfig& config() const { return config_; }
  Block& block(int64_t index) const;
  /// None. It is final because a ModelSpec and an export describe a Gpt by its config alone.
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
