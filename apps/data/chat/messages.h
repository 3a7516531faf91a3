// One message or one list of tools, in OpenAI's layout or ShareGPT's, as a template takes it. Internal.
#pragma once

#include <widegrad/apps/data/read_options.h>

namespace wg::data {

/// Refuses one that is malformed, or has a key that cannot be honoured.
Message message_of(const Json& entry, const ReadOptions& options);

/// With `wraps`, a function that stands alone goes inside {"type": "function", "function": ...}.
Json tools_of(const Json& list, bool wraps);

}  // namespace wg::data
