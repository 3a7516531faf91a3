// GptConfig: the shape and mathematics of a decoder-only transformer. GPT-2, Llama, Mistral, Qwen2 and
// Qwen3 are values of it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <widegrad/autograd/layer_ops.h>
#include <widegrad/nn/rope.h>

namespace wg::nn {

enum class Positions { learned, rotary };

/// The defaults are GPT-2 small.
struct GptConfig {
  // Limits, each well above any published model's.
  static constexpr int64_t kMaxVocabSize = 1 << 24;
  static constexpr int64_t kMaxContextLength = 1 << 24;
  static constexpr int64_t kMaxLayers = 1 << 10;
  static constexpr int64_t kMaxWidth = 1 << 20;  ///< Also of the MLP, and of all heads together.
  static constexpr int64_t kMaxHeadDim = 1 << 12;

  int64_t vocab_size = 50257;
  int64_t context_length = 1024;  ///< The most tokens in a sequence.
  int64_t layers = 12;
  int64_t width = 768;
  int64_t heads = 12;
  int64_t kv_heads = 0;   ///< A divisor of heads; 0 stands for heads.
  int64_t head_dim = 0;   ///< 0 stands for width / heads.
  int64_t mlp_width = 0;  ///< After the activation; 0 stands for 4 * width.

  NormKind norm = NormKind::layer;
  double norm_epsilon = 1e-5;
  Activation activation = Activation::gelu;
  Positions positions = Positions::learned;
  double rope_theta = 10000;
  std::optional<RopeScaling> rope_scaling;

  bool qkv_bias = true;
  bool out_bias = true;  ///< Of attention's output projection.
  bool mlp_bias = true;
  bool qk_norm = false;  ///< RMSNorm on each q and k head, before RoPE.
  bool tie_embeddings = true;
  double init_stddev = 0.02;         ///< Of new weights.
  int64_t sliding_window = 0;        ///< A token attends to this many, itself included; 0 for all.
  std::vector<bool> windowed = {};   ///< For each layer, whether it has that window. Empty if all do.
  double partial_rotary_factor = 1;  ///< RoPE turns this share of a head, from its start.

  /// A window that hides nothing. It keeps a Mistral without one from being exported as a Llama.
  static constexpr int64_t kWholeWindow = kMaxContextLength;
  bool has_window() const { return sliding_window > 0 && sliding_window < kWholeWindow; }
  /// That of one layer, or 0.
  int64_t window(int64_t layer) const {
    return has_window() && (windowed.empty() || windowed.at(layer)) ? sliding_window : 0;
  }

  /// One of preset_names(), with its context raised to `min_context_length` if it is shorter.
  static GptConfig preset(std::string_view name, int64_t min_context_length = 0);
  static std::vector<std::string> preset_names();

  /// A copy with the zeros filled in. Refuses, by name, a field that is out of range or at odds with another.
  GptConfig resolved() const;

  /// Of the weights that write to the residual stream: init_stddev / sqrt(2 * layers), as in GPT-2.
  double residual_init_stddev() const;
  /// Of a resolved config.
  Rope rope() const;

  /// Every field as it is, by its name.
  Json::Members members() const;
  /// Every field, resolved, with a version number, but for the last three where they have their defaults.
  /// Later releases read it too.
  std::string to_json() const;
  /// `source` names the text in errors.
  static GptConfig from_json(std::string_view text, std::string_view source = "model config");

  /// Whether both resolve to the same model.
  bool operator==(const GptConfig& other) const { return to_json() == other.to_json(); }
};

/// One line, such as "12 layers, width 768, 12 heads, vocabulary 50257, context 1024".
std::string describe(const GptConfig& config);

}  // namespace wg::nn
