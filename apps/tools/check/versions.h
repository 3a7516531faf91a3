// The versions of the driver and of the libraries that this process has loaded.
#pragma once

#include <string>
#include <vector>

namespace wg::check {

/// A component's name, and its version.
using Version = std::pair<std::string, std::string>;

/// Needs neither a driver nor a GPU.
std::vector<Version> versions();

namespace detail {
/// Exists only in a build with CUDA.
std::vector<Version> cuda_versions();
}  // namespace detail

}  // namespace wg::check
