// Running a model's projections in fp8. Its parameters, their gradients and its checkpoints stay as they are.
#pragma once

#include <widegrad/nn/linear.h>

namespace wg::nn {

/// Turns fp8 on or off in the product of each Linear other than a language model's head. It applies while the
/// model is training, and never to an adapter. Returns the names of the projections that it cannot be on in:
/// subclasses, those with a side that is not a multiple of 16, and hidden matrices that are no Linear's.
/// Refuses a GPU without fp8.
std::vector<std::string> use_fp8(Module& model, bool on = true);
/// Whether it is on in any projection.
bool uses_fp8(const Module& model);

namespace detail {
/// Scales every operand of the products that are in fp8 by its own peak, and not by a bound or a guess.
void use_exact_peaks(Module& model, bool on = true);
}  // namespace detail

/// One sentence on those names, for a log. Empty if there are none.
std::string describe_left_out_of_fp8(const std::vector<std::string>& names);

}  // namespace wg::nn
