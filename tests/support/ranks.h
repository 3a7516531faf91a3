// Runs part of a test on several real processes.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include <widegrad/dist/communicator.h>

namespace wg::testing {

/// Runs `body` on `ranks` new processes and fails the current test if any of them fails, throws or dies.
/// Marks the test as skipped, and returns false, if `device` is a GPU and the machine has none. Ranks share
/// GPUs if there are too few.
///
/// Threads and CUDA do not survive fork(), so each rank is this program again, which runs the current test
/// from its top, passes over earlier calls of on_ranks(), and exits at the end of this one. Whatever precedes
/// the call therefore runs in every rank too, and must not depend on chance. Every rank sees its own GPU as
/// `device`.
bool on_ranks(int ranks, Device device, const std::function<void(std::shared_ptr<dist::Communicator>)>& body);

/// True inside the processes that on_ranks() starts. Guards work that only the test's own process should do.
bool is_rank();

/// A folder that the current test shares with its ranks. It starts empty.
std::filesystem::path shared_dir();

/// The command that runs the current test, and nothing else, in a new process.
std::vector<std::string> current_test_command();

}  // namespace wg::testing
