// LoRA: a frozen projection W learns the change scale * B A, where A and B have a low rank.
#pragma once

#include <map>

#include <widegrad/nn/fp8.h>
#include <widegrad/nn/layers.h>

namespace wg::nn {

struct LoraConfig {
  static constexpr int64_t kMaxRank = 1 << 16;

  int64_t rank = 8;
  double alpha = 16;
  float dropout = 0;  ///< On each pair's input.
  /// The sites to adapt, each by the end of its dotted name. Empty for all.
  std::vector<std::string> targets = {};
  bool rank_stabilized = false;  ///< The scale is alpha / sqrt(rank), not alpha / rank.
  /// The model's own parameters that train in full, such as an embedding.
  std::vector<std::string> trained = {};
  /// For the weight of an Embedding or of the head, by its name: the ids whose rows train.
  std::map<std::string, std::vector<int32_t>> rows = {};

  float scale() const;
};

/// Rows of a projection that can take a pair A and B.
struct LoraSite {
  std::string name;    ///< What targets and PEFT's files call it.
  std::string linear;  ///< The Linear's dotted name in the model.
  std::string part;    ///< Empty for all its rows.
  int64_t begin = 0, end = 0;

  /// The dotted names of its A [rank, in] and its B [rows, rank].
  std::string a() const;
  std::string b() const;
};

/// One for each plain Linear but a language model's head, or for each of its row parts, as "blocks.0.qkv.q".
/// A stack has one, with a pair for each of its matrices.
std::vector<LoraSite> lora_sites(const Module& model);

/// Whether `target` is the end of the dotted `name`, from one of its dots on, or all of it.
bool matches_target(std::string_view name, std::string_view target);
/// Those of `sites` that the targets name. Refuses a target that names none.
std::vector<LoraSite> select_sites(const std::vector<LoraSite>& sites,
                                   const std::vector<std::string>& targets);
/// Targets for exactly the `chosen` among `sites`: the last words of their names where that is enough.
std::vector<std::string> targets_for(const std::vector<LoraSite>& chosen, const std::vector<LoraSite>& sites);

/// Freezes the model, except for `config.trained`, and adds a term to the Linear at each target. `sites` are
/// lora_sites(model) unless they are given. Do it before making an optimizer.
void add_lora(Module& model, const LoraConfig& config, const std::vector<LoraSite>& sites = {});
/// Whether any projection has such a term.
bool has_lora(const Module& model);

/// Makes a model with LoRA compute what its base does, for a scope. What trains in full stays as it is. A
/// backward pass that recomputes has to come after the scope, and no other thread may use the model
/// meanwhile.
class [[nodiscard]] WithoutAdapter : wg::detail::Scoped {
 public:
  explicit WithoutAdapter(const Module& model) : model_(model) { use(false); }
  ~WithoutAdapter() { use(true); }

 private:
  void use(bool on) const;

  const Module& model_;
};

/// All that LoRA has learned, apart from its base.
struct Adapter {
  LoraConfig config;
  /// By the names of the parameters.
  std::map<std::string, Tensor> weights = {};
  /// The model's named buffers, which training may have changed.
  std::map<std::string, Tensor> buffers = {};
};

/// Writes the weights into a model that add_lora() has prepared. A table may have fewer rows than the
/// model's.
void load_adapter(Module& model, const Adapter& adapter);
/// Adds the adapter to the weights of a model without LoRA, which then computes the same. Each sum is
/// rounded once, to the weight's dtype.
void merge_adapter(Module& model, const Adapter& adapter, const std::vector<LoraSite>& sites = {});

}  // namespace wg::nn
