#include <algorithm>

#include <widegrad/autograd/ops.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/gpt.h>

namespace wg::nn {
namespace {

/// What the user's factory makes, or else a Standard.
template <class Standard, class Base>
std::unique_ptr<Base> make_block_part(
    const std::function<std::unique_ptr<Base>(const GptConfig&, int64_t)>& factory, const GptConfig& config,
    int64_t index) {
  std::unique_ptr<Base> part = factory ? factory(config.resolved(), index) : nullptr;
  return part ? std::move(part) : std::make_unique<Standard>(config);
}

Variable embed(const Embedding& tokens, const Embedding* positions, const Pass& pass) {
  const Variable rows = positions ? pass.positions(*positions) : Variable();
  // Rows that all sequences share are added by the lookup itself.
  if (!rows.defined() || rows.rank() == 2) return embedding(tokens.weight(), pass.tokens(), rows);
  return embedding(tokens.weight(), pass.tokens()) + rows;
}

Linear::Options mlp_up_options(const GptConfig& config) {
  Linear::Options options{config.mlp_bias, Init::normal(config.init_stddev)};
  if (config.activation == Activation::swiglu)
    options.parts = {{"gate", config.mlp_width}, {"up", config.mlp_width}};
  return options;
}

}  // namespace

Mlp::Mlp(const GptConfig& config)
    : config_(config.resolved()),
      up_(add_module<Linear>("up", config_.width,
                             config_.mlp_width * (config_.activation == Activation::swiglu ? 2 : 1),
                             mlp_up_options(config_))),
      down_(add_module<Linear>(
          "down", config_.mlp_width, config_.width,
          Linear::Options{config_.mlp_bias, Init::normal(config_.residual_init_stddev())})) {}

Variable Mlp::forward(const Variable& x) { return down_(up_.forward_activate(config_.activation, x)); }

std::string Mlp::details() const { return config_.activation == Activation::swiglu ? "SwiGLU" : "GELU"; }

Block::Block(const GptConfig& config, const ModelOptions& options, int64_t index)
    : attention_norm_(add_module<Norm>("attention_norm", config.norm, config.width, config.norm_epsilon)),
      attention_(adopt_module("attention",
                              make_block_part<CausalSelfAttention>(options.make_attention, config, index))),
      mlp_norm_(add_module<Norm>("mlp_norm", config.norm, config.width, config.norm_epsilon)),
      mlp_(adopt_module("mlp", make_block_part<Mlp>(options.make_mlp, config, index))),
      dropout_(add_module<Dropout>("dropout", options.dropout)) {}

Residual Block::forward(Residual x, const AttentionContext& context) {
  x += dropout_(attention_(attention_norm_(x), context));
  x += dropout_(mlp_(mlp_norm_(x)));
  return x;
}

Gpt::Gpt(const GptConfig& config, const ModelOptions& options)
    : LanguageModel(config.resolved().context_length), config_(config.resolved()) {
  set_recompute(options.recompute);
  set_recompute_activations(options.recompute_activations);
  const BuildScope scope(options);
  ModelSpec(config_).require_weights_fit();
  const Init init = Init::normal(config_.init_stddev);

  token_embedding_ = &add_module<Embedding>("token_embedding", config_.vocab_size, config_.width, init);
  if (config_.positions == Positions::learned) {
    position_embedding_ =
        &add_module<Embedding>("position_embedding", config_.context_length, config_.width, init);
  } else {
    rotary_.emplace(config_.rotary_frequencies());
  }
  dropout_ = &add_module<Dropout>("dropout", options.dropout);
  for (int64_t i = 0; i < config_.layers; ++i) {
    blocks_.push_back(&add_module<Block>(fmt::format("blocks.{}", i), config_, options, i));
  }
  final_norm_ = &add_module<Norm>("final_norm", config_.norm, config_.width, config_.norm_epsilon);
  set_head(config_.tie_embeddings
               ? add_module<Linear>("head", token_embedding_->weight())
               : add_module<Linear>("head", config_.width, config_.vocab_size, Linear::Options{false, init}));
}

Variable Gpt::trunk(Pass& pass) {
  if (rotary_) pass.use(*rotary_);
  Residual x((*dropout_)(embed(*token_embedding_, position_embedding_, pass)));
  for (Block* block : blocks_) x = pass.through(*block, std::move(x));
  return (*final_norm_)(x);
}

Block& Gpt::block(int64_t index) const {
  WG_REQUIRE(index >= 0 && index < config_.layers, "Gpt: no block {} among {}", index, config_.layers);
  return *blocks_[index];
}

bool Gpt::supports_cache() const {
  return std::ranges::all_of(blocks_, [](const Block* block) { return block->attention().supports_cache(); });
}

bool Gpt::supports_documents() const {
  return std::ranges::all_of(blocks_,
                             [](const Block* block) { return block->attention().supports_documents(); });
}

}  // namespace wg::nn
