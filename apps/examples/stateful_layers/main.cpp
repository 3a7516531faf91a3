// A GPT whose blocks take turns with three ways to mix tokens, each of which remembers something else while
// it generates. With arguments, the program has every command of `widegrad`, and without them it verifies the
// model:
//
//   stateful_layers train --model hybrid-tiny --data book.txt --out run
#include <iostream>

#include <widegrad/apps/cli/main.h>
#include <widegrad/widegrad.h>

using namespace wg;

/// Attention whose keys and values come from one short vector for each token, which is all that it caches.
class LatentAttention : public nn::AttentionLayer {
 public:
  explicit LatentAttention(const nn::GptConfig& c)
      : heads_(c.heads),
        key_dim_(c.head_dim),
        query_(add_module<nn::Linear>("query", c.width, c.heads * c.head_dim)),
        squeeze_(add_module<nn::Linear>("squeeze", c.width, c.head_dim)),
        // A head's value is twice as long as its key.
        widen_(add_module<nn::Linear>("widen", c.head_dim, 3 * c.heads * c.head_dim, {.bias = false})),
        out_(add_module<nn::Linear>("out", 2 * c.heads * c.head_dim, c.width)) {}

  Variable forward(const Variable& x, const nn::AttentionContext& context) override {
    Variable latent = rms_norm(squeeze_(x));
    if (context.cache != nullptr) latent = context.cache->append(latent);
    const Variable kv = reshape(widen_(latent), {x.size(0), -1, heads_, 3 * key_dim_});
    const Variable q = reshape(query_(x), {x.size(0), -1, heads_, key_dim_});
    const Variable y = attention(q, slice(kv, 3, 0, key_dim_), slice(kv, 3, key_dim_, 3 * key_dim_),
                                 {.documents = context.documents});
    return out_(reshape(y, x.shape().with(2, -1)));
  }
  bool supports_cache() const override { return true; }
  bool supports_documents() const override { return true; }

 private:
  int64_t heads_, key_dim_;
  nn::Linear &query_, &squeeze_, &widen_, &out_;
};

/// Gives each token a gated sum of all so far. One vector is its whole state.
class RunningSum : public nn::AttentionLayer {
 public:
  explicit RunningSum(const nn::GptConfig& c)
      : in_(add_module<nn::Linear>("in", c.width, 2 * c.width)),
        out_(add_module<nn::Linear>("out", c.width, c.width)) {}

  Variable forward(const Variable& x, const nn::AttentionContext& context) override {
    Variable sums = cumsum(cast(swiglu(in_(x)), DType::fp32), 1);
    if (context.cache != nullptr) {
      const Tensor before = context.cache->state(x.shape().with(1, 1), DType::fp32, x.device());
      sums = sums + before;
      kernels::copy_into(before, sums.value().slice(1, x.size(1) - 1, x.size(1)));
    }
    if (context.documents.defined()) {
      const Tensor first = context.documents.begins().unsqueeze(2).expand(x.shape());
      sums = sums - gather(concat({slice(sums, 1, 0, 1) * 0, sums}, 1), 1, first);
    }
    return out_(cast(rms_norm(sums), x.dtype()));
  }
  bool supports_cache() const override { return true; }
  bool supports_documents() const override { return true; }

 private:
  nn::Linear &in_, &out_;
};

std::unique_ptr<nn::AttentionLayer> make_mixer(const nn::GptConfig& config, int64_t block) {
  if (block % 3 == 1) return std::make_unique<LatentAttention>(config);
  if (block % 3 == 2) return std::make_unique<RunningSum>(config);
  return std::make_unique<nn::GatedDeltaNet>(
      config.width, nn::DeltaNetOptions{.key_heads = config.heads, .key_dim = config.head_dim});
}

nn::Architecture hybrid_architecture() {
  const auto build = [](const Json& config, const nn::ModelOptions& options) {
    const auto size = [&](const char* key) { return config.get<int64_t>(key); };
    return std::make_unique<nn::Gpt>(
        nn::GptConfig{size("vocab_size"), size("context_length"), size("layers"), size("width"),
                      size("heads")},
        nn::GptOptions{.dropout = options.dropout, .make_attention = make_mixer});
  };
  return {
      .name = "hybrid",
      .defaults = {{"vocab_size", 256}, {"context_length", 256}, {"layers", 3}, {"width", 64}, {"heads", 2}},
      .presets = {{"hybrid-tiny", {}}},
      .build = build};
}

int main(int argc, char** argv) try {
  nn::register_architecture(hybrid_architecture());
  if (argc > 1) return cli::main(argc, argv);
  const nn::Verification result = nn::verify(nn::ModelSpec::preset("hybrid-tiny"));
  std::cout << to_string(result);
  return result ? 0 : 1;
} catch (const Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
