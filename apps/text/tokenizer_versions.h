// The versions of tokenizer.json. All else reads and writes 1.0, the only one that transformers 5 loads.
// Internal.
#pragma once

#include <widegrad/apps/text/tokenizer_settings.h>

namespace wg::data {

/// True for version 2.0, which tokenizers 1.0 saves. Refuses any but that and 1.0.
bool is_version_2(const Json& root);

/// `root`, a BPE of version 2.0, as the file of version 1.0 that gives the same ids. Refuses by name what
/// has no such form.
Json as_version_1(const Json& root);

/// The added tokens to which a file of version 2.0 gives roles, under keys such as "eos_token".
JsonFields token_roles(const Json& root);

}  // namespace wg::data
