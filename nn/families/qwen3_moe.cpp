// Qwen3 MoE: Qwen3 with experts in the place of its MLPs.
#include <widegrad/nn/families/qwen3_moe.h>

namespace wg::nn::families {

void add_qwen_experts(Family& family) {
  // The second is Widegrad's own, for Balance::loss.
  family.keys.insert({{"num_experts_per_tok", 8}, {"balance_rate", 0.0}});
  family.name({{"mlp.router", "mlp.gate"},
               {"mlp.routed.up.weight", "mlp.experts.gate_up_proj"},
               {"mlp.routed.down.weight", "mlp.experts.down_proj"}});
  family.read = [read = family.read](ConfigKeys& file) {
    if (read) read(file);
    if (file.flag("output_router_logits")) {
      file.reject("output_router_logits",
                  "is true, which adds a balancing loss that depends on the micro-batch; set it to false, "
                  "and balance with --set balance_rate=0.001");
    }
  };
}

ExpertsOptions qwen_experts(const FamilyConfig& c, const MlpOptions& mlp, bool normalize) {
  const int64_t experts = c.count("num_experts", 1, 1 << 16), top_k = c.count("num_experts_per_tok");
  if (top_k > experts)
    c.reject("num_experts_per_tok", fmt::format("is {}, and num_experts only {}", top_k, experts));
  if (top_k == 1 && normalize)
    c.reject("num_experts_per_tok",
             "is 1, and with norm_topk_prob the one gate is always 1, so the router could not learn");
  const float rate = c.at("balance_rate").as<float>() == 0 ? 0 : float(c.positive("balance_rate"));
  return {.router = {.experts = experts,
                     .top_k = top_k,
                     .normalize = normalize,
                     .balance = rate > 0 ? Balance::loss : Balance::none,
                     .rate = rate},
          .init = mlp.init,
          .down_init = mlp.down_init};
}

Family qwen3_moe() {
  Family family = qwen3().derive("qwen3_moe", "Qwen3MoeForCausalLM",
                                 {{"num_hidden_layers", 24},
                                  {"hidden_size", 2048},
                                  {"num_key_value_heads", 4},
                                  {"head_dim", {}},
                                  {"intermediate_size", 6144},
                                  {"sliding_window", {}},
                                  {"num_experts", 128},
                                  {"moe_intermediate_size", 768},
                                  {"norm_topk_prob", false},
                                  {"decoder_sparse_step", 1},
                                  {"mlp_only_layers", {}}});
  // Any window is on all layers.
  family.keys.erase("max_window_layers");
  family.keys.erase("layer_types");
  family.settle = {};
  family.read = [read = family.read](ConfigKeys& file) {
    file.values.emplace("sliding_window", 4096);
    read(file);
    file.rename("num_local_experts", "num_experts");
  };
  add_qwen_experts(family);
  family.experts_apart = true;
  family.presets = {{"qwen3-30b-a3b-shape",
                     {{"context_length", 40960},
                      {"layers", 48},
                      {"head_dim", 128},
                      {"rope_theta", 1e6},
                      {"norm_topk_prob", true}}}};

  family.block = [](const FamilyConfig& c, int64_t layer, BlockOptions block) {
    if (!c.lists("mlp_only_layers", layer) && c.count("num_experts", 0) > 0 &&
        (layer + 1) % c.count("decoder_sparse_step") == 0) {
      block.make_mlp = [&](const MlpOptions& mlp) {
        return std::make_unique<Experts>(c.width, c.count("moe_intermediate_size"),
                                         qwen_experts(c, mlp, c.flag("norm_topk_prob")));
      };
    }
    return std::make_unique<Block>(block);
  };
  return family;
}

}  // namespace wg::nn::families
