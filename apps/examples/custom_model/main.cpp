// A model of one's own, in the style of the GPT speedruns, with every command of `widegrad`:
//
//   custom_model train --model modern-tiny --data book.txt --out run --ranks 2
//   custom_model sample --model run --prompt "Once"
//
// It has norms without gains, QK norm, ReLU squared, value embeddings, U-net skips, a sliding window in every
// other block, and a soft-capped head.
#include <iostream>

#include <widegrad/apps/cli/main.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/widegrad.h>

using namespace wg;

struct ModernConfig {
  int64_t vocab_size, context_length, layers, width, heads, window;
  float soft_cap;

  explicit ModernConfig(const Json& json)
      : vocab_size(json.get<int64_t>("vocab_size")),
        context_length(json.get<int64_t>("context_length")),
        layers(json["layers"].as_integer(1, 1024)),
        width(json["width"].as_integer(1, 1 << 20)),
        heads(json["heads"].as_integer(1, width)),
        window(json["window"].as_integer(1, 1 << 24)),
        soft_cap(json.get<float>("soft_cap")) {
    if (width % (2 * heads) != 0) json["width"].reject("must be a multiple of twice the heads");
  }
};

/// Projections that write to the residual stream start at zero, so each block starts as the identity.
const nn::Linear::Options kZeros = {.bias = false, .init = nn::Init::constant(0)};

class ModernBlock : public nn::Module {
 public:
  ModernBlock(const ModernConfig& c, int64_t window)
      : heads_(c.heads),
        window_(window),
        qkv_(add_module<nn::Linear>(
            "qkv", c.width, 3 * c.width,
            {.bias = false, .parts = {{"q", c.width}, {"k", c.width}, {"v", c.width}}})),
        out_(add_module<nn::Linear>("out", c.width, c.width, kZeros)),
        up_(add_module<nn::Linear>("up", c.width, 4 * c.width, {.bias = false})),
        down_(add_module<nn::Linear>("down", 4 * c.width, c.width, kZeros)),
        value_gate_(add_parameter("value_gate", {1}, nn::Init::constant(0.5F))) {}

  /// `values` is a second embedding of the tokens, which goes straight into attention's values.
  nn::Residual forward(nn::Residual x, const nn::AttentionContext& context, const Variable& values) {
    const Shape by_head = {values.size(0), values.size(1), heads_, -1};
    const Variable qkv = reshape(qkv_(rms_norm(x.value())), by_head.with(2, 3 * heads_));
    const auto part = [&](int64_t i) { return slice(qkv, 2, i * heads_, (i + 1) * heads_); };
    const Variable q = rotary(rms_norm(part(0)), context.rotary);
    const Variable k = rotary(rms_norm(part(1)), context.rotary);
    const Variable v = part(2) + value_gate_ * reshape(values, by_head);
    x += out_(reshape(nn::attend(q, k, v, context, {.window = window_}), values.shape()));
    return x += down_(pow(relu(up_(rms_norm(x.value()))), 2));
  }

 private:
  int64_t heads_, window_;
  nn::Linear &qkv_, &out_, &up_, &down_;
  Variable value_gate_;
};

class Modern : public nn::LanguageModel {
 public:
  explicit Modern(const ModernConfig& c)
      : LanguageModel(c.context_length),
        soft_cap_(c.soft_cap),
        rotary_(c.width / c.heads, /*theta=*/10000),
        embedding_(add_module<nn::Embedding>("embedding", c.vocab_size, c.width)),
        values_(add_module<nn::Embedding>("values", c.vocab_size, c.width)),
        skip_gates_(add_parameter("skip_gates", {(c.layers + 1) / 2}, nn::Init::constant(1))) {
    for (int64_t i = 0; i < c.layers; ++i) {
      const int64_t window = i % 2 == 0 ? c.window : 0;
      blocks_.push_back(&add_module<ModernBlock>(fmt::format("blocks.{}", i), c, window));
    }
    set_head(add_module<nn::Linear>("head", c.width, c.vocab_size, kZeros));
  }

  LogitOptions logit_options() const override { return {.soft_cap = soft_cap_}; }
  bool supports_cache() const override { return true; }

 private:
  Variable trunk(nn::Pass& pass) override {
    pass.use(rotary_);
    const Variable values = values_(pass.tokens());
    nn::Residual x(rms_norm(embedding_(pass.tokens())));
    std::vector<Variable> skips;
    for (int64_t i = 0, layers = std::ssize(blocks_); i < layers; ++i) {
      // A block in the second half also gets the input of its mirror image in the first.
      const int64_t mirror = layers - 1 - i;
      if (mirror < i) x += slice(skip_gates_, 0, mirror, mirror + 1) * skips[mirror];
      if (i < mirror) skips.push_back(x.value());
      x = pass.through(*blocks_[i], x, values);
    }
    return rms_norm(x.value());
  }

  float soft_cap_;
  nn::RotaryTable rotary_;
  nn::Embedding &embedding_, &values_;
  Variable skip_gates_;
  std::vector<ModernBlock*> blocks_;
};

nn::Architecture modern_architecture() {
  return {.name = "modern",
          .defaults = {{"vocab_size", 256},
                       {"context_length", 1024},
                       {"layers", 12},
                       {"width", 768},
                       {"heads", 6},
                       {"window", 256},
                       {"soft_cap", 15}},
          .presets = {{"modern-tiny",
                       {{"context_length", 64}, {"layers", 4}, {"width", 64}, {"heads", 2}, {"window", 16}}}},
          .build = [](const Json& config, const nn::ModelOptions& /*options*/) {
            return std::make_unique<Modern>(ModernConfig(config));
          }};
}

int main(int argc, char** argv) try {
  nn::register_architecture(modern_architecture());
  if (argc > 1) return cli::main(argc, argv);
  std::cout << *nn::ModelSpec::preset("modern-tiny").outline() << "\nFor the commands, pass --help.\n";
  return 0;
} catch (const Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
