#include <algorithm>

#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/recompute.h>
#include <widegrad/autograd/saved.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/embedding.h>
#include <widegrad/nn/auxiliary_loss.h>
#include <widegrad/nn/language_model.h>

namespace wg::nn {
namespace {

Variable soft_capped(const Variable& logits, float cap) {
  return cap == 0 ? logits : cast(tanh(cast(logits, DType::fp32) / cap) * cap, logits.dtype());
}

}  // namespace

KvCache::KvCache(int64_t capacity) : capacity_(capacity) {
  WG_REQUIRE(capacity > 0, "KvCache: the capacity has to be positive, got {}", capacity);
}

void KvCache::reserve(int64_t capacity) {
  if (capacity <= capacity_) return;
  const auto grown = [&](const Tensor& old) {
    if (!old.defined()) return old;
    Tensor room = Tensor::empty(old.shape().with(1, capacity), old.dtype(), old.device());
    kernels::copy_into(room.slice(1, 0, length_), old.slice(1, 0, length_));
    return room;
  };
  for (LayerCache& layer : layers_) layer = {capacity, grown(layer.keys), grown(layer.values)};
  capacity_ = capacity;
}

void KvCache::truncate(int64_t length) {
  WG_REQUIRE(length >= 0 && length <= length_, "KvCache: cannot keep {} of its {} tokens", length, length_);
  length_ = length;
}

Pass::Pass(Tensor tokens, KvCache* cache, Documents documents, bool recompute, std::weak_ptr<void> model)
    : tokens_(std::move(tokens)),
      cache_(cache),
      context_{.start = cache ? cache->length() : 0, .documents = std::move(documents)},
      recompute_(recompute && grad_enabled()),
      model_(std::move(model)) {}

Variable Pass::positions(const Embedding& table) const {
  if (context_.documents.defined()) return embedding(table.weight(), context_.documents.positions());
  return slice(table.weight(), 0, context_.start, context_.start + tokens_.size(1));
}

void Pass::use(RotaryTable& table) {
  const Tensor rows = table.rows(context_.start, context_.start + tokens_.size(1), tokens_.device());
  context_.rotary = rows;
  if (!context_.documents.defined()) return;
  context_.rotary = kernels::embedding(rows.view({rows.size(0), -1}), context_.documents.positions(), {})
                        .view(rows.shape().inserted(0, tokens_.size(0)));
}

AttentionContext Pass::next_context() {
  AttentionContext context = context_;
  if (cache_ != nullptr) {
    if (blocks_ == cache_->layers_.size()) cache_->layers_.push_back({.capacity = cache_->capacity()});
    context.cache = &cache_->layers_[blocks_];
    context.cache->appends = 0;
  }
  ++blocks_;
  return context;
}

Variable Pass::recomputed(const Module& block, std::function<Variable()> forward) const {
  const std::vector<NamedBuffer> buffers = block.buffers();
  std::vector<WriteWatch> watches;
  watches.reserve(buffers.size());
  for (const NamedBuffer& buffer : buffers) watches.emplace_back(buffer.value);
  Variable y = recompute([forward = std::move(forward), model = model_] {
    WG_REQUIRE(!model.expired(), "with recompute, the model has to outlive the backward pass");
    return forward();
  });
  for (size_t i = 0; i < buffers.size(); ++i) {
    WG_REQUIRE(!watches[i].written(),
               "block {} writes its buffer '{}', and recompute would do so twice; turn that off, or write "
               "the buffer outside the block",
               blocks_ - 1, buffers[i].name);
  }
  return y;
}

void Pass::finish() const {
  WG_REQUIRE(blocks_ > 0 || (cache_ == nullptr && !context_.documents.defined()),
             "a KV cache and packed documents reach only blocks that trunk() runs with Pass::through()");
  if (cache_ == nullptr) return;
  for (size_t i = 0; i < blocks_; ++i) {
    WG_REQUIRE(
        cache_->layers_[i].appends <= 1,
        "block {} calls attend() more than once, and has one place in the KV cache; make it two blocks", i);
  }
  cache_->length_ += tokens_.size(1);
}

LanguageModel::LanguageModel(int64_t context_length) : context_length_(context_length) {
  WG_REQUIRE(context_length > 0, "the model's context length has to be positive, got {}", context_length);
}

Linear& LanguageModel::head() const {
  WG_REQUIRE(head_ != nullptr, "the model has no head; call set_head() in its constructor");
  return *head_;
}

std::vector<NamedParameter> LanguageModel::hidden_matrices() const {
  std::vector<NamedParameter> matrices = parameters();
  std::erase_if(matrices, [&](const NamedParameter& each) {
    return each.variable.rank() < 2 || each.variable.is_same(head().weight());
  });
  for (std::vector<const Module*> open = {this}; !open.empty();) {
    const Module* const module = open.back();
    open.pop_back();
    for (const Child& child : module->children()) open.push_back(child.module.get());
    if (const auto* const table = dynamic_cast<const Embedding*>(module))
      std::erase_if(matrices,
                    [&](const NamedParameter& each) { return each.variable.is_same(table->weight()); });
  }
  return matrices;
}

void LanguageModel::check_input(const Tensor& tokens, const KvCache* cache,
                                const Documents& documents) const {
  WG_REQUIRE(tokens.defined(), "the model's tokens are undefined");
  WG_REQUIRE(tokens.dtype() == DType::int32 && tokens.rank() == 2 && tokens.numel() > 0 &&
                 tokens.device() == device(),
             "the model needs tokens as int32[batch, T] on {}, at least one, got {}", device(),
             describe(tokens));
  const int64_t length = (cache ? cache->length() : 0) + tokens.size(1);
  WG_REQUIRE(length <= context_length_,
             "a sequence of {} tokens is longer than the model's context length, {}", length,
             context_length_);
  if (documents.defined()) {
    WG_REQUIRE(cache == nullptr, "a KV cache holds one document in each row, so it takes no packed ones");
    WG_REQUIRE(supports_documents(),
               "the model or one of its attention layers does not support packed documents; give it one "
               "record to a row");
    WG_REQUIRE(documents.positions().shape() == tokens.shape(),
               "the documents have shape {}, and the tokens {}", documents.positions().shape(),
               tokens.shape());
  }
  if (cache == nullptr) return;
  WG_REQUIRE(length <= cache->capacity(), "{} tokens do not fit a KV cache for {}", length,
             cache->capacity());
  WG_REQUIRE(!grad_enabled(), "a KV cache carries no gradients; use it under NoGrad");
  WG_REQUIRE(supports_cache(), "the model or one of its attention layers does not support a KV cache");
}

Variable LanguageModel::hidden(const Tensor& tokens, KvCache* cache, const Documents& documents) {
  const bool labelled = !documents.defined() && tokens.labels().defined();
  const Documents packed = labelled ? Documents(tokens.labels()) : documents;
  check_input(tokens, cache, packed);
  const wg::detail::ReportScope reports(detail::reports_within(*this));
  std::optional<AuxiliaryLoss> unclaimed;
  if (const auto& now = wg::detail::modes().reports;
      is_training() && !now.muted && now.auxiliary_loss == nullptr)
    unclaimed.emplace();
  Pass pass(tokens, cache, packed, recompute_, alive_);
  const RecomputeActivations remaking(recompute_activations_ || wg::detail::modes().recompute_activations);
  Variable x = trunk(pass);
  WG_REQUIRE(x.defined() && x.rank() == 3 && x.shape().without(2) == tokens.shape(),
             "trunk() has to give [batch, T, width] for tokens of shape {}, got {}", tokens.shape(),
             describe(x.defined() ? x.value() : Tensor()));
  pass.finish();
  if (unclaimed && unclaimed->sum().defined() && unclaimed->sum().requires_grad() && x.requires_grad()) {
    x.on_grad([](const Tensor& /*gradient*/) {
      refuse(
          "the model's layers have auxiliary losses, which this loss leaves out; run the model within an "
          "nn::AuxiliaryLoss, and add its sum()");
    });
  }
  return x;
}

Variable LanguageModel::forward(const Tensor& tokens, KvCache* cache, const Documents& documents) {
  return soft_capped(head()(hidden(tokens, cache, documents)), logit_options().soft_cap);
}

Tensor LanguageModel::next_logits(const Tensor& tokens, KvCache* cache) {
  const NoGrad no_grad;
  const Tensor states = hidden(tokens, cache).value();
  // GPT-2's logits lie near -100, where bf16 values are 0.5 apart, so they go to fp32 unrounded.
  return soft_capped(head().forward_fp32(states.select(1, states.size(1) - 1)), logit_options().soft_cap)
      .value();
}

Variable LanguageModel::loss(const Tensor& tokens, const Tensor& targets, Reduction reduction,
                             const Documents& documents) {
  LogitOptions options = logit_options();
  if (!is_training()) options.z_loss = 0;
  const wg::detail::ReportScope reports(detail::reports_within(*this));
  std::optional<AuxiliaryLoss> auxiliary;
  if (is_training() && reduction != Reduction::none) auxiliary.emplace();
  Variable loss =
      head().forward_cross_entropy(hidden(tokens, nullptr, documents), targets, reduction, options);
  if (!auxiliary || !auxiliary->sum().defined()) return loss;
  if (reduction == Reduction::sum) return loss + auxiliary->sum();
  return loss + auxiliary->sum() / clamp(sum(cast(ge(targets, 0), DType::fp32)), 1);
}

std::vector<std::pair<std::string, Linear*>> projections(const Module& model) {
  const auto* const language_model = dynamic_cast<const LanguageModel*>(&model);
  const Module* const head = language_model != nullptr ? &language_model->head() : nullptr;
  std::vector<std::pair<std::string, Linear*>> found;
  const std::function<void(const Module&, const std::string&)> visit = [&](const Module& parent,
                                                                           const std::string& prefix) {
    for (const auto& [name, child] : parent.children()) {
      auto* const linear = dynamic_cast<Linear*>(child.get());
      if (linear == nullptr) visit(*child, prefix + name + ".");
      if (linear != nullptr && linear != head) found.emplace_back(prefix + name, linear);
    }
  };
  visit(model, "");
  return found;
}

}  // namespace wg::nn
