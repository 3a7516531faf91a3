// A family's config.json and tensors. Internal: it is not part of the stable API.
#pragma once

#include <widegrad/nn/family.h>

namespace wg::nn::detail {

// Keys of a family's config that hold what goes along to an export: the keys of config.json that the family
// has no use for, and the config.json around a "text_config".
inline constexpr const char* kOtherKeys = "other_keys";
inline constexpr const char* kWrapperKey = "wrapper";

/// The name in a config for a key of config.json.
std::string own_key(const std::string& key);

/// The keys of a config.json under their own names, with defaults for those that it lacks.
ConfigKeys read_family_keys(const Family& family, const Json& file);
/// The reverse, without the dtype and the special tokens.
Json write_family_keys(const Family& family, const ConfigKeys& config);

/// Checked and complete.
FamilyConfig settled(const Family& family, const ConfigKeys& keys);

/// As HfMapping::tensors. `standard` is an outline of what the config makes.
std::vector<HfTensor> family_tensors(const Family& family, const LanguageModel& model,
                                     const LanguageModel& standard, bool wrapped = false);

}  // namespace wg::nn::detail
