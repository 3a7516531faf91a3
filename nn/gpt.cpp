#include <widegrad/nn/architecture.h>
#include <widegrad/nn/gpt.h>

namespace wg::nn {
namespace {

const GptConfig& fitting(const GptConfig& config, const ModelOptions& options) {
  const BuildScope scope(options);
  ModelSpec(config).require_weights_fit();
  return config;
}

}  // namespace

BlockOptions block_options(const GptConfig& config, int64_t layer, const ModelOptions& options) {
  const GptConfig c = config.resolved();
  const Init init = Init::normal(float(c.init_stddev)),
             residual_init = Init::normal(float(c.residual_init_stddev()));
  const auto epsilon = static_cast<float>(c.norm_epsilon);
  const bool rotary = c.positions == Positions::rotary;
  BlockOptions block{.attention = {.width = c.width,
                                   .heads = c.heads,
                                   .kv_heads = c.kv_heads,
                                   .head_dim = c.head_dim,
                                   .qkv_bias = c.qkv_bias,
                                   .out_bias = c.out_bias,
                                   .rotary = rotary,
                                   .attend = {.window = c.window(layer)},
                                   .init = init,
                                   .out_init = residual_init},
                     .mlp = {c.width, c.mlp_width, c.activation, c.mlp_bias, init, residual_init},
                     .norm = {c.norm, epsilon},
                     .dropout = options.dropout};
  if (c.qk_norm) block.attention.qk_norm = {NormKind::rms, epsilon};
  if (rotary) block.rope = c.rope();
  if (options.make_attention)
    block.make_attention = [=](const auto& /*standard*/) { return options.make_attention(c, layer); };
  if (options.make_mlp) block.make_mlp = [=](const auto& /*standard*/) { return options.make_mlp(c, layer); };
  return block;
}

DecoderOptions decoder_options(const GptConfig& config, const ModelOptions& options) {
  const GptConfig c = config.resolved();
  return {
      .vocab_size = c.vocab_size,
      .context_length = c.context_length,
      .layers = c.layers,
      .width = c.width,
      .make_block = [=](int64_t layer) { return std::make_unique<Block>(block_options(c, layer, options)); },
      .norm = {c.norm, static_cast<float>(c.norm_epsilon)},
      .learned_positions = c.positions == Positions::learned,
      .tie_embeddings = c.tie_embeddings,
      .init = Init::normal(float(c.init_stddev)),
      .dropout = options.dropout};
}

Gpt::Gpt(const GptConfig& config, const ModelOptions& options)
    : Decoder(decoder_options(fitting(config, options), options), options), config_(config.resolved()) {}

}  // namespace wg::nn
