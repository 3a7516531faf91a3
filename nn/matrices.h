// A model's matrices, sorted by what fp8, LoRA and Muon can do with them.
#pragma once

#include <widegrad/nn/linear.h>

namespace wg::nn {

/// Each Linear below `model` but a language model's head, with its dotted name.
std::vector<std::pair<std::string, Linear*>> projections(const Module& model);

namespace detail {
/// The parameters of two or more dimensions that do not map one hidden state to another: a depthwise kernel
/// [channels, 1, W], and a router's weight, which is known by its name.
std::vector<NamedParameter> routers_and_kernels(const Module& model);

/// A language model's hidden matrices that belong to no Linear, and which fp8 and LoRA therefore cannot
/// reach.
std::vector<NamedParameter> bare_matrices(const Module& model);
}  // namespace detail

}  // namespace wg::nn
