// What `widegrad doctor` finds out about a whole job under a launcher. Each call is collective.
#pragma once

#include <filesystem>

#include <widegrad/dist/communicator.h>

namespace wg::check {

/// Each collective's bus bandwidth, which is what one link carries and so does not depend on the ranks'
/// number.
std::string bus_bandwidths(dist::Communicator& world);

/// Names the rank that takes the longest over a matrix product. Every collective waits for that one.
std::string slowest_rank(dist::Communicator& world);

/// Has every rank write and rename a file in `folder`, as a checkpoint does. Throws on all if one cannot.
void require_shared_folder(dist::Communicator& world, const std::filesystem::path& folder);

}  // namespace wg::check
