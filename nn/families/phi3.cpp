// Phi-3 and Phi-4: Llama with packed projections, LongRoPE, and RoPE on part of a head.
#include <widegrad/nn/families/families.h>

namespace wg::nn::families {

Family phi3() {
  static constexpr const char* kOriginal = "original_max_position_embeddings";
  Family family = like_llama().derive("phi3", "Phi3ForCausalLM",
                                      {{"vocab_size", 32064},
                                       {"max_position_embeddings", 4096},
                                       {"hidden_size", 3072},
                                       {"intermediate_size", 8192},
                                       {"rms_norm_eps", 1e-5},
                                       {"partial_rotary_factor", 1.0},
                                       {"sliding_window", {}},
                                       {"pad_token_id", 32000}});
  family.name({{"attention.qkv", "self_attn.qkv_proj"}, {"mlp.up", "mlp.gate_up_proj"}});

  family.read = [](ConfigKeys& file) {
    file.set(kOriginal, file.take(kOriginal, 4096));
    for (const char* key : {"rope_scaling", "rope_parameters"}) {
      if (!file.has(key)) continue;
      // Early files have other names for LongRoPE.
      ConfigKeys rope(file.at(key));
      const std::string type = rope.at(rope.has("rope_type") ? "rope_type" : "type").dump();
      if (type != R"("su")" && type != R"("yarn")") continue;
      rope.set("rope_type", "longrope");
      file.set(key, Json::parse(Json::object({{key, rope.values}}).dump(), file.source)[key]);
    }
  };
  family.write = [](ConfigKeys& file) {
    file.set(kOriginal, file.at("max_position_embeddings"));
    if (!file.has("rope_scaling")) return;
    // transformers 4 takes the type and the two lists there, and nothing else.
    ConfigKeys rope(file.at("rope_scaling"));
    file.set(kOriginal, rope.take(kOriginal));
    rope.rename("rope_type", "type");
    file.set("rope_scaling", rope.values);
  };
  family.settle = [](FamilyConfig& c) {
    if (c.rope_scaling && !std::holds_alternative<LongScaling>(*c.rope_scaling))
      c.reject("rope_scaling", "has to be of the type longrope, the only one that transformers gives a phi3");
  };
  return family;
}

}  // namespace wg::nn::families
