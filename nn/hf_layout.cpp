#include <widegrad/kernels/aliasing.h>
#include <widegrad/nn/hf_layout.h>

namespace wg::nn::detail {
namespace {

/// Keyed by a layer's name within its block, or within the model for those outside the blocks. Where Hugging
/// Face has a layer for each part of a packed one, the key ends in the part's name.
std::map<std::string, std::string> hf_layer_names(HfFamily family) {
  if (family == HfFamily::gpt2) {
    return {{"token_embedding", "wte"},       {"position_embedding", "wpe"},    {"attention_norm", "ln_1"},
            {"attention.qkv", "attn.c_attn"}, {"attention.out", "attn.c_proj"}, {"mlp_norm", "ln_2"},
            {"mlp.up", "mlp.c_fc"},           {"mlp.down", "mlp.c_proj"},       {"final_norm", "ln_f"}};
  }
  return {{"token_embedding", "embed_tokens"},
          {"attention_norm", "input_layernorm"},
          {"attention.qkv.q", "self_attn.q_proj"},
          {"attention.qkv.k", "self_attn.k_proj"},
          {"attention.qkv.v", "self_attn.v_proj"},
          {"attention.q_norm", "self_attn.q_norm"},
          {"attention.k_norm", "self_attn.k_norm"},
          {"attention.out", "self_attn.o_proj"},
          {"mlp_norm", "post_attention_layernorm"},
          {"mlp.up.gate", "mlp.gate_proj"},
          {"mlp.up.up", "mlp.up_proj"},
          {"mlp.down", "mlp.down_proj"},
          {"final_norm", "norm"}};
}

}  // namespace

HfFamily hf_family(const GptConfig& c) {
  const bool even_heads = c.kv_heads == c.heads && c.heads * c.head_dim == c.width;
  if (c.norm == NormKind::layer && c.activation == Activation::gelu && c.positions == Positions::learned &&
      c.qkv_bias && c.out_bias && c.mlp_bias && even_heads && c.sliding_window == 0) {
    return HfFamily::gpt2;
  }
  if (c.norm == NormKind::rms && c.activation == Activation::swiglu && c.positions == Positions::rotary) {
    if (c.sliding_window == 0) {
      if (!c.qk_norm && c.qkv_bias == c.out_bias && c.width % c.heads == 0) return HfFamily::llama;
      if (!c.qk_norm && c.qkv_bias && !c.out_bias && !c.mlp_bias) return HfFamily::qwen2;
      if (c.qk_norm && c.qkv_bias == c.out_bias && !c.mlp_bias) return HfFamily::qwen3;
    }
    if (!c.qk_norm && !c.qkv_bias && !c.out_bias && !c.mlp_bias) return HfFamily::mistral;
  }
  refuse(
      "none of Hugging Face's gpt2, llama, mistral, qwen2 and qwen3 has this model's mix of norm, "
      "activation, positions, heads, biases and window; use save_weights() and load_weights(). Its config: "
      "{}",
      c.to_json());
}

std::vector<HfTensor> hf_tensors(const LanguageModel& model, const GptConfig& config) {
  const HfFamily family = hf_family(config);
  const std::map<std::string, std::string> layer_names = hf_layer_names(family);
  std::map<std::string, Tensor> values;
  for (const auto& [name, variable] : model.parameters()) values[name] = variable.value();

  std::vector<HfTensor> tensors;
  for (const auto& [name, standard] : ModelSpec(config).outline()->parameters()) {
    const Shape& shape = standard.shape();
    const Tensor& value = values[name];
    WG_REQUIRE(value.defined() && value.shape() == shape,
               "Hugging Face's weights need a parameter '{}' of shape {}, which a custom layer has replaced",
               name, shape);
    if (name == "head.weight") {
      tensors.push_back({kHfHead, value});
      continue;
    }
    // The name is [blocks.N.]LAYER.{weight,bias}.
    const bool in_block = name.starts_with("blocks.");
    const size_t index = name.find('.'), begin = in_block ? name.find('.', index + 1) + 1 : 0;
    const size_t end = name.rfind('.');
    std::string prefix = family == HfFamily::gpt2 ? "transformer." : "model.";
    if (in_block) prefix += (family == HfFamily::gpt2 ? "h" : "layers") + name.substr(index, begin - index);

    // GPT-2's blocks store matrices as [in, out].
    const bool transposed = family == HfFamily::gpt2 && in_block && shape.rank() == 2;
    const std::string kind = name.substr(end);
    const auto add = [&](const std::string& layer, const Tensor& rows) {
      tensors.push_back(
          {fmt::format("{}{}{}", prefix, layer_names.at(layer), kind), transposed ? rows.t() : rows});
    };
    const std::string layer = name.substr(begin, end - begin);
    if (layer_names.contains(layer)) {
      add(layer, value);
      continue;
    }
    int64_t row = 0;
    for (const RowPart& part : standard.row_parts()) {
      add(fmt::format("{}.{}", layer, part.name), value.slice(0, row, row + part.rows));
      row += part.rows;
    }
  }
  return tensors;
}

const HfMapping& require_hf_mapping(const ModelSpec& spec, std::string_view purpose) {
  const Architecture& architecture = spec.architecture();
  if (architecture.hugging_face) return *architecture.hugging_face;
  refuse("cannot {}: the architecture '{}' gives no mapping to Hugging Face's files", purpose,
         architecture.name);
}

std::vector<HfTensor> all_hf_tensors(const LanguageModel& model, const ModelSpec& spec) {
  std::vector<HfTensor> tensors = require_hf_mapping(spec, "name the weights").tensors(model, spec.config());
  // Mappings tend to follow the model's order, so each search goes on from where the last one ended.
  size_t next = 0;
  const auto require_mapped = [&](const std::string& name, const Tensor& whole) {
    int64_t mapped = 0;
    for (size_t seen = 0; seen < tensors.size() && mapped < whole.numel(); ++seen) {
      const Tensor& view = tensors[next++ % tensors.size()].view;
      mapped += kernels::may_overlap(view, whole) ? view.numel() : 0;
    }
    WG_REQUIRE(mapped >= whole.numel(),
               "the Hugging Face mapping of '{}' has views of only {} of the {} values in '{}'",
               spec.architecture().name, mapped, whole.numel(), name);
  };
  for (const auto& [name, variable] : model.parameters()) require_mapped(name, variable.value());
  for (const auto& [name, value] : model.buffers()) require_mapped(name, value);
  return tensors;
}

}  // namespace wg::nn::detail
