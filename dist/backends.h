// The two implementations of Communicator that join() chooses between. Both calls are collective.
#pragma once

#include <memory>
#include <string>

#include <widegrad/dist/communicator.h>

namespace wg::dist {

class Roster;

/// `address` is where the other ranks reach this one, or empty to use loopback alone.
std::shared_ptr<Communicator> connect_gloo(std::unique_ptr<Roster> roster, const std::string& address);

/// Exists only in a build with CUDA. `shared` says that some ranks are on one GPU.
std::shared_ptr<Communicator> connect_nccl(std::unique_ptr<Roster> roster, const std::string& address,
                                           Device device, bool shared);

}  // namespace wg::dist
