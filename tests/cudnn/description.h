// Holds what kernels/cudnn/graph.cpp tells cuDNN to the problem that it was given. The emulated tests cannot,
// since they replace that file.
#pragma once

#include <widegrad/kernels/cudnn/graph.h>

namespace wg::kernels::cudnn {

/// Checks each tensor's shape, layout, dtype and memory, the scale, the mask and the other options.
void expect_described(const Graph& graph, const Problem& problem);

}  // namespace wg::kernels::cudnn
