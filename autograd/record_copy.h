// record() for the ops that move elements or find indices. Internal.
#pragma once

#include <widegrad/autograd/record.h>

namespace wg::detail {

/// For an op that copies or selects elements of `sources`. It has a gradient of its own, which is kept as
/// wide as theirs.
Variable record_copy(const char* op, const Tensor& value, const std::vector<Variable>& sources,
                     Backward backward);

/// For a `value` that needs no gradient. recompute() still has to know what the op read.
inline Variable record_constant(const char* op, const Tensor& value, const std::vector<Variable>& inputs) {
  return record(op, value, inputs, [](const Tensor& /*dy*/, Sinks& /*grad*/) {});
}

}  // namespace wg::detail
