// Random tensors and dropout.
#pragma once

#include <widegrad/core/random.h>
#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/sink.h>

namespace wg::kernels {

/// Normal values. They are drawn on the CPU, so every device gets the same ones.
void fill_normal(const Tensor& out, RandomKey key, float mean = 0, float stddev = 1);
/// The same for a part of a tensor: `out` gets the elements from number `first` on.
void fill_normal_from(int64_t first, const Tensor& out, RandomKey key, float mean, float stddev);
/// Uniform values in [low, high), before rounding to the tensor's dtype.
void fill_uniform(const Tensor& out, RandomKey key, float low = 0, float high = 1);

/// Says which elements dropout keeps. With g = first_element + i, element i is kept when
/// unit_float(key.bits(g / 4, step).word[g % 4]) >= probability. Nothing is stored: backward draws it again.
struct DropoutMask {
  float probability = 0;
  RandomKey key;
  int64_t first_element = 0;
  int64_t step = 0;
  /// Optional int64 scalar on the device that is added to `step`, so that a captured CUDA graph can advance.
  Tensor step_offset;
};

/// out (+)= x / (1 - probability) where kept, and 0 elsewhere. It is its own backward.
void dropout_into(const Sink& out, const Tensor& x, const DropoutMask& mask);

// Both are contiguous, each with its own float dtype. probability < 1.
WG_BACKENDS(void dropout(const Sink& out, const Tensor& x, const DropoutMask& mask))

}  // namespace wg::kernels
