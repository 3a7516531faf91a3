#include <algorithm>
#include <typeinfo>

#include <widegrad/autograd/ops.h>
#include <widegrad/nn/decoder.h>

namespace wg::nn {
namespace {

/// What the factory makes, or else a Standard.
template <class Standard, class Base, class Options>
std::unique_ptr<Base> make_block_part(const std::function<std::unique_ptr<Base>(const Options&)>& factory,
                                      const Options& options) {
  std::unique_ptr<Base> part = factory ? factory(options) : nullptr;
  return part ? std::move(part) : std::make_unique<Standard>(options);
}

}  // namespace

Block::Block(const BlockOptions& o)
    : attention_norm_(add_module<Norm>("attention_norm", o.attention.width, o.norm)),
      attention_(adopt_module(o.attention_name,
                              make_block_part<CausalSelfAttention>(o.make_attention, o.attention))),
      mlp_norm_(add_module<Norm>("mlp_norm", o.mlp.width, o.norm)),
      mlp_(adopt_module("mlp", make_block_part<Mlp>(o.make_mlp, o.mlp))),
      dropout_(add_module<Dropout>("dropout", o.dropout)),
      rope_(o.rope) {}

Residual Block::forward(Residual x, const AttentionContext& context) {
  // A standard layer does the same with the norm before it and the add after it, and fuses them.
  if (dropout_.is_identity() && typeid(attention_) == typeid(CausalSelfAttention)) {
    static_cast<CausalSelfAttention&>(attention_).add_to_stream(x, attention_norm_, context);
  } else {
    x += dropout_(attention_(attention_norm_(x), context));
  }
  if (dropout_.is_identity() && typeid(mlp_) == typeid(Mlp)) {
    static_cast<Mlp&>(mlp_).add_to_stream(x, mlp_norm_);
  } else {
    x += dropout_(mlp_(mlp_norm_(x)));
  }
  return x;
}

Decoder::Decoder(const DecoderOptions& o, const ModelOptions& build)
    : LanguageModel(o.context_length), options_(o) {
  WG_REQUIRE(o.make_block, "Decoder: its options need make_block");
  options_.make_block = {};  // what it captures need not outlive the constructor
  set_recompute(build.recompute);
  set_recompute_activations(build.recompute_activations);
  const BuildScope scope(build);

  token_embedding_ = &add_module<Embedding>("token_embedding", o.vocab_size, o.width, o.init);
  if (o.learned_positions)
    position_embedding_ = &add_module<Embedding>("position_embedding", o.context_length, o.width, o.init);
  dropout_ = &add_module<Dropout>("dropout", o.dropout);
  for (int64_t i = 0; i < o.layers; ++i) {
    const std::optional<Rope>& rope =
        blocks_.emplace_back(&adopt_module(fmt::format("blocks.{}", i), o.make_block(i)))->rope();
    const int64_t first = std::ranges::find(blocks_, rope, &Block::rope) - blocks_.begin();
    tables_.push_back(first < i ? tables_[first] : rope ? std::make_shared<RotaryTable>(*rope) : nullptr);
  }
  final_norm_ = &add_module<Norm>("final_norm", o.width, o.norm);
  set_head(o.tie_embeddings ? add_module<Linear>("head", token_embedding_->weight())
                            : add_module<Linear>("head", o.width, o.vocab_size, {false, o.init}));
}

Variable Decoder::embed(const Pass& pass) const {
  const Tensor& tokens = pass.tokens();
  const Variable rows = position_embedding_ != nullptr ? pass.positions(*position_embedding_) : Variable();
  // Rows that all sequences share are added by the lookup itself.
  const bool fused = rows.defined() && rows.rank() == 2 && !options_.padding_id &&
                     options_.embedding_scale == 1 && !token_embedding_->has_rows();
  Variable x =
      fused ? embedding(token_embedding_->weight(), tokens, rows) : token_embedding_->forward(tokens);
  if (options_.padding_id && x.requires_grad())
    x = where(reshape(eq(tokens, *options_.padding_id), x.shape().with(2, 1)), x.detach(), x);
  if (options_.embedding_scale != 1) x *= options_.embedding_scale;
  return rows.defined() && !fused ? x + rows : x;
}

Variable Decoder::trunk(Pass& pass) {
  Residual x((*dropout_)(cast(embed(pass), dtype())));
  for (size_t i = 0; i < blocks_.size(); ++i) {
    if (tables_[i]) pass.use(*tables_[i]);
    x = pass.through(*blocks_[i], std::move(x));
  }
  const Variable y = (*final_norm_)(x);
  return options_.logit_scale == 1 ? y : y * options_.logit_scale;
}

Block& Decoder::block(int64_t index) const {
  WG_REQUIRE(index >= 0 && index < options_.layers, "the model has no block {} among {}", index,
             options_.layers);
  return *blocks_[index];
}

bool Decoder::supports_cache() const {
  return std::ranges::all_of(blocks_, [](const Block* block) { return block->attention().supports_cache(); });
}

bool Decoder::supports_documents() const {
  return std::ranges::all_of(blocks_,
                             [](const Block* block) { return block->attention().supports_documents(); });
}

}  // namespace wg::nn
