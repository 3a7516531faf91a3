// Steps that can fail on one rank, such as writing a file, and whose failure all ranks have to share.
// Internal.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <widegrad/dist/communicator.h>

namespace wg::train {

/// Runs `action` on every rank and returns each rank's text. If it throws on any, all throw the first error.
std::vector<std::string> together(dist::Communicator& communicator, std::string_view label,
                                  const std::function<std::string()>& action);

/// Runs `action` on rank 0 while the others wait. If it throws, all do.
void on_first_rank(dist::Communicator& communicator, std::string_view label,
                   const std::function<void()>& action);

/// Waits until this rank sees what another has just made, and refuses if it never does. A network file system
/// can take a minute to forget that a name was absent.
void await_path(const std::filesystem::path& path, const dist::Communicator& communicator);

/// As together(), for an action that may outlast the communicator's timeout. Among several ranks it runs on a
/// thread of its own, while they keep answering each other; so it must not use the communicator or the
/// device. It should throw once `stop` is true: after a signal that StopSignals caught on any rank, or a lost
/// rank.
std::vector<std::string> together_without_timeout(
    dist::Communicator& communicator, std::string_view label,
    const std::function<std::string(const std::function<bool()>& stop)>& action);

}  // namespace wg::train
