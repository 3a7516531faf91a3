// Qwen3.5 MoE: Qwen3.5 with experts, one of them shared and gated, in the place of its MLPs.
#include <widegrad/nn/families/qwen3_moe.h>

namespace wg::nn::families {

Family qwen3_5_moe_text() {
  Family family = qwen3_5_text().derive("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM",
                                        {{"num_hidden_layers", 40},
                                         {"hidden_size", 2048},
                                         {"num_key_value_heads", 2},
                                         {"num_experts", 256},
                                         {"moe_intermediate_size", 512},
                                         {"shared_expert_intermediate_size", 512}});
  family.keys.erase("intermediate_size");
  add_qwen_experts(family);
  family.name({{"mlp.shared.up.gate", "mlp.shared_expert.gate_proj"},
               {"mlp.shared.up.up", "mlp.shared_expert.up_proj"},
               {"mlp.shared.down", "mlp.shared_expert.down_proj"},
               {"mlp.shared_gate", "mlp.shared_expert_gate"}});
  family.wrapper = {.type = "qwen3_5_moe"};

  family.block = [dense = family.block](const FamilyConfig& c, int64_t layer, BlockOptions block) {
    block.make_mlp = [&](const MlpOptions& mlp) {
      ExpertsOptions experts = qwen_experts(c, mlp, /*normalize=*/true);
      experts.shared_hidden = c.count("shared_expert_intermediate_size");
      experts.gates_shared = true;
      return std::make_unique<Experts>(c.width, c.count("moe_intermediate_size"), experts);
    };
    return dense(c, layer, block);
  };
  return family;
}

}  // namespace wg::nn::families
