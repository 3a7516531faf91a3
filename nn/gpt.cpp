#include <algorithm>

#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/recompute.h>
#include <widegrad/core/format.h>
#include <widegrad/nn/gpt.h>
#include <widegrad/nn/gpt_cost.h>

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

/// Refuses at once what would otherwise fill the memory a layer at a time, until the system kills the
/// process.
void require_weights_fit(const GptConfig& config, const GptOptions& options) {
  const int64_t count = parameter_count(config), memory = usable_memory(options.device);
  WG_REQUIRE(count <= memory / size_of(options.dtype),
             "the model's {} parameters take {} in {}, and {} has {} of memory; use a smaller model or dtype",
             format_count(count), format_bytes(count * size_of(options.dtype)), options.dtype, options.device,
             format_bytes(memory));
}

}  // namespace

Mlp::Mlp(const GptConfig& config)
    : config_(config.resolved()),
      up_(add_module<Linear>("up", config_.width,
                             config_.mlp_width * (config_.activation == Activation::swiglu ? 2 : 1),
                             Linear::Options{config_.mlp_bias, Init::normal(config_.init_stddev)})),
      down_(add_module<Linear>(
          "down", config_.mlp_width, config_.width,
          Linear::Options{config_.mlp_bias, Init::normal(config_.residual_init_stddev())})) {}

Variable Mlp::forward(const Variable& x) {
  return down_(linear_activate(config_.activation, x, up_.weight(), up_.bias()));
}

std::string Mlp::details() const { return config_.activation == Activation::swiglu ? "SwiGLU" : "GELU"; }

Block::Block(const GptConfig& config, const GptOptions& options, int64_t index)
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

KvCache::KvCache(int64_t capacity) : capacity_(capacity) {
  WG_REQUIRE(capacity > 0, "KvCache: the capacity has to be positive, got {}", capacity);
}

Gpt::Gpt(const GptConfig& config, const GptOptions& options)
    : config_(config.resolved()), recompute_(options.recompute) {
  const BuildScope scope({options.dtype, options.device, options.initialize});
  require_weights_fit(config_, options);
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
  head_ = config_.tie_embeddings
              ? &add_module<Linear>("head", token_embedding_->weight())
              : &add_module<Linear>("head", config_.width, config_.vocab_size, Linear::Options{false, init});
}

void Gpt::check_input(const Tensor& tokens, const KvCache* cache) const {
  WG_REQUIRE(tokens.defined(), "Gpt: the tokens are undefined");
  WG_REQUIRE(tokens.dtype() == DType::int32 && tokens.rank() == 2 && tokens.numel() > 0 &&
                 tokens.device() == device(),
             "Gpt: needs tokens as int32[batch, T] on {}, at least one, got {}", device(), describe(tokens));
  const int64_t length = (cache ? cache->length() : 0) + tokens.size(1);
  WG_REQUIRE(length <= config_.context_length,
             "Gpt: a sequence of {} tokens is longer than the model's context length, {}", length,
             config_.context_length);
  if (cache == nullptr) return;
  WG_REQUIRE(length <= cache->capacity(), "Gpt: {} tokens do not fit a KV cache for {}", length,
             cache->capacity());
  WG_REQUIRE(!grad_enabled(), "Gpt: a KV cache carries no gradients; use it under NoGrad");
  WG_REQUIRE(supports_cache(), "Gpt: one of the attention layers does not support a KV cache");
}

Variable Gpt::hidden(const Tensor& tokens, KvCache* cache) {
  check_input(tokens, cache);
  AttentionContext context{.start = cache ? cache->length() : 0};
  const int64_t end = context.start + tokens.size(1);
  if (cache) cache->layers_.resize(blocks_.size(), {.capacity = cache->capacity()});

  Variable positions;
  if (rotary_) {
    context.rotary = rotary_->rows(context.start, end, device());
  } else {
    positions = slice(position_embedding_->weight(), 0, context.start, end);
  }

  Residual x((*dropout_)(embedding(token_embedding_->weight(), tokens, positions)));
  for (size_t i = 0; i < blocks_.size(); ++i) {
    Block* const block = blocks_[i];
    if (cache) context.cache = &cache->layers_[i];
    if (recompute_ && grad_enabled()) {
      x = Residual(recompute([block, context, input = x.value(), model = std::weak_ptr(alive_)] {
        WG_REQUIRE(!model.expired(), "Gpt: with recompute, the model has to outlive the backward pass");
        return block->forward(Residual(input), context).value();
      }));
    } else {
      x = block->forward(std::move(x), context);
    }
  }
  if (cache) cache->length_ = end;
  return (*final_norm_)(x);
}

Variable Gpt::loss(const Tensor& tokens, const Tensor& targets, Reduction reduction) {
  return linear_cross_entropy(hidden(tokens), head_->weight(), targets, reduction);
}

Block& Gpt::block(int64_t index) const {
  WG_REQUIRE(index >= 0 && index < config_.layers, "Gpt: no block {} among {}", index, config_.layers);
  return *blocks_[index];
}

bool Gpt::supports_cache() const {
  return std::ranges::all_of(blocks_, [](const Block* block) { return block->attention().supports_cache(); });
}

}  // namespace wg::nn
