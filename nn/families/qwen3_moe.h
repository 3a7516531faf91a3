// The experts that Qwen's sparse families share.
#pragma once

#include <widegrad/nn/experts.h>
#include <widegrad/nn/families/families.h>

namespace wg::nn::families {

/// Adds the keys and names that both have.
void add_qwen_experts(Family& family);
/// For a block that would have had this MLP.
ExpertsOptions qwen_experts(const FamilyConfig& config, const MlpOptions& mlp, bool normalize);

}  // namespace wg::nn::families
