// A weight in a safetensors file. Internal: it is not part of the stable API.
#pragma once

#include <widegrad/core/safetensors.h>

namespace wg::nn::detail {

struct StoredWeight {
  std::shared_ptr<const SafetensorsReader> file;
  std::string name;

  /// Refuses a tensor that is missing or has another shape than `out`. Any float dtype stands for another.
  void require_like(const Tensor& out) const;
  /// `out` has any layout and device. A lazy one keeps the file, and reads it when its values are made.
  void read_into(const Tensor& out) const;
};

}  // namespace wg::nn::detail
