// Cases for a communicator: each runs one collective on whole numbers, whose results are known exactly.
#pragma once

#include <memory>
#include <vector>

#include <widegrad/apps/tools/check/cases.h>
#include <widegrad/dist/communicator.h>

namespace wg::check {

/// Every rank runs every case, in order, on the communicator's device. All get the same outcome: that of the
/// first rank with a wrong result, if there is one.
std::vector<Case> collective_cases(const std::shared_ptr<dist::Communicator>& world);

}  // namespace wg::check
