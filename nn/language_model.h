// LanguageModel: what training, evaluation, generation and planning ask of a model. A subclass gives a trunk
// from tokens to hidden states, and a head.
#pragma once

#include <widegrad/nn/attention.h>
#include <widegrad/nn/matrices.h>

namespace wg::nn {

/// Is shown the stream before and after each block. Internal, for verify().
using BlockObserver = std::function<void(const Module& block, const Tensor& stream)>;

/// One forward pass, as a trunk sees it. Blocks that run through it get their share of the KV cache, the
/// documents and RoPE, and are recomputed when that is on.
class Pass : wg::detail::Scoped {
 public:
  /// int32 [batch, T]
  const Tensor& tokens() const { return tokens_; }
  /// The rows of a table of learned positions for these tokens: [T, width], or with documents
  /// [batch, T, width].
  Variable positions(const Embedding& table) const;
  /// Gives the blocks from now on the rows of `table` for these tokens, as their context's `rotary`.
  void use(RotaryTable& table);

  /// block.forward(x, context, extra...), where x is a Variable or a Residual. The block is a Module.
  template <class Block, class Stream, class... Extra>
  Stream through(Block& block, Stream x, const Extra&... extra) {
    const AttentionContext context = next_context();
    if (wide_) widen(x);
    if (recompute_) value_of(x);  // so that one sum is kept, and not its two terms
    if (observer_) observer_(block, value_of(x).value());
    Stream y = !recompute_ ? Stream(block.forward(std::move(x), context, extra...))
                           : with_value(x, recomputed(block, [&block, context, x, extra...] {
                                          Stream result = block.forward(Stream(x), context, extra...);
                                          return value_of(result);
                                        }));
    if (observer_) observer_(block, value_of(y).value());
    return y;
  }

 private:
  friend class LanguageModel;
  Pass(Tensor tokens, KvCache* cache, Documents documents, bool recompute, bool wide,
       std::weak_ptr<void> model, const BlockObserver& observer);
  static Variable value_of(const Variable& x) { return x; }
  static Variable value_of(Residual& x) { return x.whole_sum(); }
  static Variable with_value(const Variable& /*x*/, const Variable& value) { return value; }
  static Residual with_value(Residual x, const Variable& value) {
    x.sum_ = value;
    return x;
  }
  static void widen(Residual& x) { x.widen(); }
  static void widen(const Variable& x);
  Tensor rows_of(RotaryTable& table) const;
  AttentionContext next_context();
  Variable recomputed(const Module& block, std::function<Variable()> forward) const;
  /// Counts the tokens into the cache.
  void finish() const;

  Tensor tokens_;
  KvCache* cache_;
  AttentionContext context_;
  bool recompute_, wide_;
  std::weak_ptr<void> model_;
  const BlockObserver& observer_;
  size_t blocks_ = 0;
  std::map<const RotaryTable*, Tensor> rotary_;  // the rows of each table that it has used
};

/// Tokens and targets are int32 [batch, T] on the model's device. With `documents`, each document of a row
/// gets the results that it would get alone. They default to the tokens' labels(), which packed rows have.
class LanguageModel : public Module {
 public:
  /// What the head reads: [batch, T, width]. With a cache, which needs NoGrad, `tokens` follow those in it
  /// and are added to it.
  Variable hidden(const Tensor& tokens, KvCache* cache = nullptr, const Documents& documents = {});
  /// Logits [batch, T, vocab_size], after any soft cap.
  Variable forward(const Tensor& tokens, KvCache* cache = nullptr, const Documents& documents = {});
  Variable operator()(const Tensor& tokens, KvCache* cache = nullptr) { return forward(tokens, cache); }
  /// The logits after each sequence's last token: fp32 [batch, vocab_size], with no gradient. With int32
  /// `rows`, they are for those sequences alone.
  Tensor next_logits(const Tensor& tokens, KvCache* cache = nullptr, const Tensor& rows = {});
  /// The head's cross-entropy, for which a plain Linear never forms the whole logits. targets[b][t] is the
  /// token that follows tokens[b][t], or kIgnoreTarget. In training mode it includes the z-loss and, unless
  /// it is per token, what the layers gave to add_auxiliary_loss().
  Variable loss(const Tensor& tokens, const Tensor& targets, Reduction reduction = Reduction::mean,
                const Documents& documents = {});

  Linear& head() const;
  /// The parameters of two or more dimensions that belong to no Embedding and not to the head, and are
  /// neither a router's nor a depthwise kernel: those for Muon.
  std::vector<NamedParameter> hidden_matrices() const;
  /// The head's soft cap and z-loss.
  virtual LogitOptions logit_options() const { return {}; }
  /// Say so if positions come from the Pass, and all that mixes them honours its context, as attend() does.
  /// Otherwise generation runs the whole text for each token, and packed documents are refused. verify()
  /// checks both claims.
  virtual bool supports_cache() const { return false; }
  virtual bool supports_documents() const { return supports_cache(); }

  int64_t vocab_size() const { return head().base_weight().size(0); }
  /// The most tokens in a sequence.
  int64_t context_length() const { return context_length_; }
  Device device() const { return head().base_weight().device(); }
  /// That of the parameters that keep none of their own, and so of the activations.
  DType dtype() const;
  /// Keeps only each block's input, and runs the block again in the backward pass.
  void set_recompute(bool on) { recompute_ = on; }
  /// Runs the trunk under RecomputeActivations, which saves less and repeats no product.
  void set_recompute_activations(bool on) { recompute_activations_ = on; }
  /// Has the head multiply in fp32. Internal, for an audit.
  void set_fp32_logits(bool on) { fp32_logits_ = on; }
  void set_observer(BlockObserver observer) { observer_ = std::move(observer); }

 protected:
  explicit LanguageModel(int64_t context_length);
  /// The constructor names one of the model's layers as its head.
  void set_head(Linear& head) { head_ = &head; }
  /// From pass.tokens() to what the head reads.
  virtual Variable trunk(Pass& pass) = 0;

 private:
  void check_input(const Tensor& tokens, const KvCache* cache, const Documents& documents) const;

  int64_t context_length_;
  Linear* head_ = nullptr;
  bool recompute_ = false, recompute_activations_ = false, fp32_logits_ = false;
  BlockObserver observer_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();  // a graph may outlive the blocks it recomputes
};

}  // namespace wg::nn
