// Decoder: an embedding, a stack of blocks, a norm and a head. It knows no family of models and no config.
#pragma once

#include <widegrad/nn/language_model.h>

namespace wg::nn {

struct BlockOptions {
  AttentionOptions attention;
  MlpOptions mlp;
  NormOptions norm = {};
  std::optional<Rope> rope = {};  ///< What its context's `rotary` is made of.
  float dropout = 0;              ///< On each branch.

  /// Other layers in the place of the standard ones. Either may return null for that.
  std::function<std::unique_ptr<AttentionLayer>(const AttentionOptions&)> make_attention = {};
  std::function<std::unique_ptr<Layer>(const MlpOptions&)> make_mlp = {};
  std::string attention_name = "attention";
};

/// A pre-norm block. Children: "attention_norm", "attention", "mlp_norm", "mlp" and "dropout". A subclass
/// joins them in another way, or adds to them.
class Block : public Module {
 public:
  explicit Block(const BlockOptions& options);

  virtual Residual forward(Residual x, const AttentionContext& context);
  AttentionLayer& attention() const { return attention_; }
  Layer& mlp() const { return mlp_; }
  const std::optional<Rope>& rope() const { return rope_; }

 protected:
  Norm& attention_norm_;
  AttentionLayer& attention_;
  Norm& mlp_norm_;
  Layer& mlp_;
  Dropout& dropout_;

 private:
  std::optional<Rope> rope_;
};

struct DecoderOptions {
  int64_t vocab_size = 0, context_length = 0, layers = 0, width = 0;
  std::function<std::unique_ptr<Block>(int64_t layer)> make_block;
  NormOptions norm = {};  ///< The last one.
  bool learned_positions = false;
  bool tie_embeddings = false;
  Init init = Init::normal(kInitStddev);
  float dropout = 0;  ///< On the embeddings.

  float embedding_scale = 1, logit_scale = 1;
  float soft_cap = 0;  ///< Of the logits.
  /// This token's embedding gets no gradient from the places where it is read.
  std::optional<int32_t> padding_id = {};
};

/// Children: "token_embedding", any "position_embedding", "dropout", "blocks.N", "final_norm" and "head".
class Decoder : public LanguageModel {
 public:
  /// `build` says how its parameters are made, and what it recomputes.
  explicit Decoder(const DecoderOptions& options, const ModelOptions& build = {});

  Block& block(int64_t index) const;
  /// This and the trunk are final, because a ModelSpec and an export describe a Decoder by its config alone.
  LogitOptions logit_options() const final { return {.soft_cap = options_.soft_cap}; }
  /// Whether every block's attention does.
  bool supports_cache() const override;
  bool supports_documents() const override;

 private:
  Variable trunk(Pass& pass) final;
  Variable embed(const Pass& pass) const;

  DecoderOptions options_;
  Embedding *token_embedding_ = nullptr, *position_embedding_ = nullptr;
  Dropout* dropout_ = nullptr;
  std::vector<Block*> blocks_;
  /// Each block's, or null. Blocks with the same Rope share one.
  std::vector<std::shared_ptr<RotaryTable>> tables_;
  Norm* final_norm_ = nullptr;
};

}  // namespace wg::nn
