// Other settings for some of a job's parameters, which are chosen by name.
#pragma once

#include <optional>
#include <string>

#include <widegrad/core/dtype.h>

namespace wg::train {

/// Muon is for the blocks' matrices, with AdamW for the rest.
enum class OptimizerKind { adamw, sgd, muon };

/// Where several groups match a parameter, each setting comes from the last that has it.
struct Group {
  std::string pattern;  ///< For whole names, as a shell's is: `*` matches any text.
  bool frozen = false;
  std::optional<double> lr_scale = {};
  std::optional<double> weight_decay = {};  ///< Also for gains and biases.
  std::optional<OptimizerKind> optimizer = {};
  std::optional<DType> grad_dtype = {}, param_dtype = {};

  bool operator==(const Group&) const = default;
};

/// Reads PATTERN:SETTING,... such as "*.mlp.*:lr-scale=0.5,grad-dtype=bf16".
Group parse_group(std::string_view text);
std::string to_string(const Group& group);
std::string to_string(OptimizerKind kind);

}  // namespace wg::train
