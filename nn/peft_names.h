// What PEFT calls a model's parameters and an adapter's. Internal: it is not part of the stable API.
#pragma once

#include <set>

#include <widegrad/nn/peft.h>

namespace wg::nn::detail {

/// In the metadata of an adapter's weights.
inline constexpr const char* kPeftBaseKey = "widegrad_base";

struct PeftNames {
  struct Whole {
    std::string module, kind;  ///< Such as "model.embed_tokens" and "weight".
    std::string parameter;     ///< Its name here. A tied one is listed for each module that has it.
  };

  explicit PeftNames(const ModelSpec& spec);

  std::vector<LoraSite> sites;
  /// The parameters outside the sites that are one tensor there too, which an adapter may hold in full.
  std::vector<Whole> wholes;
  /// The named buffers: the key of each in an adapter's file, by its name here.
  std::map<std::string, std::string> buffer_keys;
  bool transposed = false;  ///< The sites' weights are stored as [in, out].
  /// The sites that are stacks of experts there too, and so parameters and not modules.
  std::set<std::string> stacks;
  /// A pattern for the modules of any vision tower beside the model, or empty.
  std::string other_modules;
  /// transformers loads the model's folder as its wrapper or as the text model alone, and PEFT skips the keys
  /// that are for the other.
  bool loads_both_ways = false;

  /// The module under which PEFT's files have the pair of one of the `chosen`. PEFT wraps a module once for
  /// each of its parameters that it adapts.
  std::string module_of(const LoraSite& site, const std::vector<LoraSite>& chosen) const;
};

inline constexpr const char* kPeftKeyStart = "base_model.model.";

/// Where a wrapper has the text model.
inline constexpr std::string_view kWrappedStart = "model.language_model.";

/// The key of the same tensor in an adapter for the text model alone.
std::string text_model_key(const std::string& key);

/// The kind of the tensor that has the rows of a table's trainable_token_indices.
inline constexpr const char* kPeftRows = "token_adapter.trainable_tokens_delta";

inline std::string peft_key(const std::string& module, std::string_view kind) {
  return fmt::format("{}{}.{}", kPeftKeyStart, module, kind);
}

}  // namespace wg::nn::detail
