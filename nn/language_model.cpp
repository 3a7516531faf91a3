#include <algorithm>
#include <atomic>

#include <widegrad/autograd/leaves.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/recompute.h>
#include <widegrad/autograd/saved.h>
#include <widegrad/core/log.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/embedding.h>
#include <widegrad/nn/auxiliary_loss.h>
#include <widegrad/nn/language_model.h>

namespace wg::nn {
namespace {

Variable soft_capped(const Variable& logits, float cap) {
  return cap == 0 ? logits : cast(tanh(cast(logits, DType::fp32) / cap) * cap, logits.dtype());
}

}  // namespace

Pass::Pass(Tensor tokens, KvCache* cache, Documents documents, bool recompute, bool wide,
           std::weak_ptr<void> model, const BlockObserver& observer)
    : tokens_(std::move(tokens)),
      cache_(cache),
      context_{.start = cache ? cache->length() : 0, .documents = std::move(documents)},
      recompute_(recompute && grad_enabled()),
      wide_(wide),
      model_(std::move(model)),
      observer_(observer) {
  if (cache_ != nullptr) cache_->begin_pass();
}

void Pass::widen(const Variable& x) {
  static std::atomic_flag said;
  if (x.dtype() == DType::fp32 || said.test_and_set()) return;
  logging::warning(
      "the recipe's fp32 residual stream has no effect: this model's blocks pass on a Variable, and not an "
      "nn::Residual");
}

Variable Pass::positions(const Embedding& table) const {
  if (context_.documents.defined()) return embedding(table.weight(), context_.documents.positions());
  return slice(table.weight(), 0, context_.start, context_.start + tokens_.size(1));
}

void Pass::use(RotaryTable& table) {
  Tensor& rows = rotary_[&table];
  if (!rows.defined()) rows = rows_of(table);
  context_.rotary = rows;
}

Tensor Pass::rows_of(RotaryTable& table) const {
  const int64_t length = tokens_.size(1), end = context_.start + length;
  const std::optional<int64_t> longest_short = table.longest_short_text();
  if (cache_ != nullptr && longest_short) cache_->holds_only_on_this_side(*longest_short, end);
  Tensor rows = table.rows(context_.start, end, tokens_.device());
  const Documents& documents = context_.documents;
  if (!documents.defined()) return rows;
  const Shape per_token = rows.shape().inserted(0, tokens_.size(0));
  Variable index = documents.positions();
  if (longest_short && length > *longest_short) {
    // Each document goes by its own length, as it would alone.
    rows = concat({rows, table.rows(0, *longest_short, tokens_.device())}, 0).value();
    const Variable is_short = le(Variable(documents.ends()) - documents.begins(), double(*longest_short));
    index = where(is_short, index + float(length), index);
  }
  return kernels::embedding(rows.view({rows.size(0), -1}), index.value(), {}).view(per_token);
}

AttentionContext Pass::next_context() {
  AttentionContext context = context_;
  if (cache_ != nullptr) context.cache = &cache_->layer(blocks_, tokens_.size(1));
  ++blocks_;
  return context;
}

Variable Pass::recomputed(const Module& block, std::function<Variable()> forward) const {
  std::vector<NamedBuffer> buffers = block.buffers();
  std::ranges::move(block.buffers(BufferKind::unsaved), std::back_inserter(buffers));
  std::vector<WriteWatch> watches;
  watches.reserve(buffers.size());
  for (const NamedBuffer& buffer : buffers) watches.emplace_back(buffer.value);
  Variable y = recompute([forward = std::move(forward), model = model_] {
    WG_REQUIRE(!model.expired(), "with recompute, the model has to outlive the backward pass");
    return forward();
  });
  for (size_t i = 0; i < buffers.size(); ++i) {
    WG_REQUIRE(!watches[i].written(),
               "block {} writes {}, and recompute would do so twice; turn that off, or write the buffer in "
               "after_step()",
               blocks_ - 1, buffers[i].name.empty() ? "a buffer" : "its buffer '" + buffers[i].name + "'");
  }
  return y;
}

void Pass::finish() const {
  WG_REQUIRE(blocks_ > 0 || (cache_ == nullptr && !context_.documents.defined()),
             "a KV cache and packed documents reach only blocks that trunk() runs with Pass::through()");
  // A plan may try it on any model.
  WG_REQUIRE(blocks_ > 0 || !recompute_ || shapes_only(),
             "recompute reaches only blocks that trunk() runs with Pass::through(), and there are none");
  if (cache_ != nullptr) cache_->end_pass(tokens_, blocks_);
}

LanguageModel::LanguageModel(int64_t context_length) : context_length_(context_length) {
  WG_REQUIRE(context_length > 0, "the model's context length has to be positive, got {}", context_length);
}

Linear& LanguageModel::head() const {
  WG_REQUIRE(head_ != nullptr, "the model has no head; call set_head() in its constructor");
  return *head_;
}

DType LanguageModel::dtype() const {
  const Variable& weight = head().base_weight();
  if (!weight.kept_dtype()) return weight.dtype();
  const Variable usual = find_parameter([](const Variable& each) { return !each.kept_dtype(); });
  return (usual.defined() ? usual : weight).dtype();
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
  if (cache != nullptr && cache->replays()) cache->replay([&](const Tensor& kept) { hidden(kept, cache); });
  if (cache != nullptr && !cache->holds_for(cache->length() + tokens.size(1))) {
    const int64_t kept = cache->length();
    Variable all;
    cache->replay([&](const Tensor& earlier) { all = hidden(concat({earlier, tokens}, 1).value(), cache); });
    cache->length_ = all.size(1);
    return slice(all, 1, kept, all.size(1));
  }
  const wg::detail::ReportScope reports(detail::reports_within(*this));
  std::optional<AuxiliaryLoss> unclaimed;
  if (const auto& now = wg::detail::modes().reports;
      is_training() && !now.muted && now.auxiliary_loss == nullptr)
    unclaimed.emplace();
  Pass pass(tokens, cache, packed, recompute_, find_parameter(wg::detail::wide_stream).defined(), alive_,
            observer_);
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
  return fp32_logits_ ? cast(x, DType::fp32) : x;
}

Variable LanguageModel::forward(const Tensor& tokens, KvCache* cache, const Documents& documents) {
  return soft_capped(head()(hidden(tokens, cache, documents)), logit_options().soft_cap);
}

Tensor LanguageModel::next_logits(const Tensor& tokens, KvCache* cache, const Tensor& rows) {
  const NoGrad no_grad;
  Tensor states = hidden(tokens, cache).value().select(1, tokens.size(1) - 1);
  if (rows.defined()) states = index_select(states, 0, rows).value();
  // GPT-2's logits lie near -100, where bf16 values are 0.5 apart, so they go to fp32 unrounded.
  return soft_capped(head().forward_fp32(states), logit_options().soft_cap).value();
}

Variable LanguageModel::loss(const Tensor& tokens, const Tensor& targets, Reduction reduction,
                             const Documents& documents) {
  LogitOptions options = logit_options();
  if (!is_training()) options.z_loss = 0;
  const wg::detail::ReportScope reports(detail::reports_within(*this));
  std::optional<AuxiliaryLoss> auxiliary;
  if (is_training() && reduction != Reduction::none) auxiliary.emplace(targets);
  Variable loss =
      head().forward_cross_entropy(hidden(tokens, nullptr, documents), targets, reduction, options);
  if (!auxiliary || !auxiliary->sum().defined()) return loss;
  if (reduction == Reduction::sum) return loss + auxiliary->sum();
  return loss + auxiliary->sum() / clamp(sum(cast(ge(targets, 0), DType::fp32)), 1);
}

}  // namespace wg::nn
