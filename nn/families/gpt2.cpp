// GPT-2: learned positions, LayerNorm, GELU and biases.
#include <widegrad/nn/families/families.h>

namespace wg::nn::families {

Family gpt2() {
  static const std::map<std::string, std::string> spellings = {{"n_positions", "max_position_embeddings"},
                                                               {"n_layer", "num_hidden_layers"},
                                                               {"n_embd", "hidden_size"},
                                                               {"n_head", "num_attention_heads"}};
  Family family{.type = "gpt2",
                .model_class = "GPT2LMHeadModel",
                .model_name = "transformer",
                .blocks_name = "h",
                .transposed = true};
  family.keys = {{"vocab_size", 50257},  {"max_position_embeddings", 1024}, {"num_hidden_layers", 12},
                 {"hidden_size", 768},   {"num_attention_heads", 12},       {"intermediate_size", {}},
                 {"rms_norm_eps", 1e-5}, {"tie_word_embeddings", true},     {"initializer_range", 0.02}};
  // All of these are the tanh form. Plain "gelu" is the erf form.
  family.only = {{"activation_function",
                  {"gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"}},
                 {"scale_attn_weights", {true}},
                 {"scale_attn_by_inverse_layer_idx", {false}}};
  family.names = {
      {"token_embedding", "wte"},       {"position_embedding", "wpe"},    {"attention_norm", "ln_1"},
      {"attention.qkv", "attn.c_attn"}, {"attention.out", "attn.c_proj"}, {"mlp_norm", "ln_2"},
      {"mlp.up", "mlp.c_fc"},           {"mlp.down", "mlp.c_proj"},       {"final_norm", "ln_f"}};

  family.read = [](ConfigKeys& file) {
    // transformers also takes the other models' names for these, and prefers them.
    for (const auto& [own, usual] : spellings)
      if (!file.has(usual)) file.rename(own, usual);
    file.set("intermediate_size", file.take("n_inner"));
    file.set("rms_norm_eps", file.take("layer_norm_epsilon"));
  };
  family.write = [](ConfigKeys& file) {
    for (const auto& [own, usual] : spellings) file.rename(usual, own);
    file.rename("intermediate_size", "n_inner");
    file.rename("rms_norm_eps", "layer_norm_epsilon");
    file.set("n_ctx", file.at("n_positions"));  // llama.cpp's converter reads this one
    for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) file.set(key, 0.0);
  };
  return family;
}

}  // namespace wg::nn::families
