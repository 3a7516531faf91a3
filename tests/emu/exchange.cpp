#include "tests/emu/exchange.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <random>
#include <string>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/emu/runtime.h"

namespace wg::emu {

/// All zeros is the starting state. Rounds alternate between two slots: a rank starts round n + 2 only after
/// every rank has started round n + 1, and so has finished reading round n.
struct Exchange::Shared {
  struct Rank {
    std::atomic<int> process;
    std::atomic<bool> closing, left;
    bool gone() const { return left || (process != 0 && kill(process, 0) != 0 && errno == ESRCH); }
    std::atomic<uint64_t> rounds;
    uint64_t gpu;
    int size;
    Signature signatures[2];
    alignas(16) std::byte slots[2][kSlotBytes];
  };
  uint64_t token;
  Rank ranks[kMaxRanks];
};

ExchangeId Exchange::create() {
  const ExchangeId id = {getpid(), memfd_create("emulated NCCL", MFD_CLOEXEC), std::random_device()()};
  WG_EMU_REQUIRE(id.descriptor >= 0 && ftruncate(id.descriptor, sizeof(Shared)) == 0 &&
                     pwrite(id.descriptor, &id.token, sizeof id.token, 0) == sizeof id.token,
                 "NCCL: cannot make shared memory: %s", std::strerror(errno));
  return id;
}

Exchange::Exchange(const ExchangeId& id, int rank, int size, uint64_t gpu)
    : id_(id), rank_(rank), size_(size) {
  WG_EMU_REQUIRE(size <= kMaxRanks, "NCCL: at most %d ranks are emulated", kMaxRanks);
  const std::string path = "/proc/" + std::to_string(id.process) + "/fd/" + std::to_string(id.descriptor);
  struct stat file = {};
  if (stat(path.c_str(), &file) != 0 || file.st_size != sizeof(Shared)) return;
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  void* memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  close(descriptor);
  if (memory == MAP_FAILED) return;
  shared_ = static_cast<Shared*>(memory);
  WG_EMU_REQUIRE(shared_->token == id.token, "NCCL: the unique id is that of an earlier communicator");
  Shared::Rank& self = shared_->ranks[rank];
  WG_EMU_REQUIRE(self.process == 0, "NCCL: rank %d joins twice", rank);
  self.gpu = gpu;
  self.size = size;
  self.process = getpid();
}

Exchange::~Exchange() {
  if (!open()) return;
  shared_->ranks[rank_].left = true;
  munmap(shared_, sizeof(Shared));
  if (id_.process == getpid()) close(id_.descriptor);
}

bool Exchange::all_joined() const {
  for (int r = 0; r < size_; ++r) {
    const Shared::Rank& other = shared_->ranks[r];
    if (other.process == 0) return false;
    WG_EMU_REQUIRE(other.size == size_, "NCCL: rank %d expects %d ranks, and rank %d expects %d", rank_,
                   size_, r, other.size);
  }
  return true;
}

bool Exchange::device_used_twice() const {
  for (int r = 0; r < size_; ++r) {
    for (int earlier = 0; earlier < r; ++earlier) {
      if (shared_->ranks[r].gpu == shared_->ranks[earlier].gpu) return true;
    }
  }
  return false;
}

void Exchange::publish(const Signature& signature, const void* data, size_t bytes) {
  Shared::Rank& self = shared_->ranks[rank_];
  const uint64_t round = self.rounds + 1;
  self.signatures[round % 2] = signature;
  if (bytes > 0) std::memcpy(self.slots[round % 2], data, bytes);
  self.rounds = round;
}

bool Exchange::round_complete() const {
  const uint64_t round = shared_->ranks[rank_].rounds;
  const Signature& mine = shared_->ranks[rank_].signatures[round % 2];
  for (int r = 0; r < size_; ++r) {
    if (shared_->ranks[r].rounds < round) return false;
    const Signature& theirs = shared_->ranks[r].signatures[round % 2];
    WG_EMU_REQUIRE(theirs == mine, "NCCL: the ranks disagree: rank %d calls %s where rank %d calls %s", rank_,
                   mine.data(), r, theirs.data());
  }
  return true;
}

const std::byte* Exchange::slot(int rank) const {
  return shared_->ranks[rank].slots[shared_->ranks[rank_].rounds % 2];
}

bool Exchange::awaited() const {
  for (int r = 0; r < size_; ++r) {
    if (shared_->ranks[r].rounds > shared_->ranks[rank_].rounds) return true;
  }
  return false;
}

bool Exchange::all_closing() {
  shared_->ranks[rank_].closing = true;
  return std::all_of(shared_->ranks, shared_->ranks + size_,
                     [](const Shared::Rank& other) { return other.closing || other.gone(); });
}

int Exchange::lost_rank() const {
  for (int r = 0; r < size_; ++r) {
    const Shared::Rank& other = shared_->ranks[r];
    if (other.gone() && other.rounds < shared_->ranks[rank_].rounds) return r;
  }
  return -1;
}

}  // namespace wg::emu
