// The activations in fp64, for the families whose kernels have one in them.
#pragma once

#include <vector>

#include <widegrad/kernels/activation.h>

namespace wg::check {

struct ExactActivation {
  std::vector<double> y, dx, dbias;
};

/// `width` is that of y and dy.
ExactActivation exact_activation(kernels::Activation kind, int64_t width, const std::vector<double>& x,
                                 const std::vector<double>& dy);

}  // namespace wg::check
