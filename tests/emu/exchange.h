// How the ranks of the NCCL double move data: in rounds, through memory that they share. The memory has no
// name in any folder, so it goes away with the last process however that ends.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace wg::emu {

/// Finds the shared memory through the process that made it.
struct ExchangeId {
  int process, descriptor;
  uint64_t token;
};

/// Describes a collective in words. It has to be the same on every rank.
using Signature = std::array<char, 96>;

class Exchange {
 public:
  static constexpr int kMaxRanks = 64;
  static constexpr size_t kSlotBytes = 256 << 10;

  static ExchangeId create();
  /// `gpu` tells GPUs apart as NCCL does, by their machine and their place in it.
  Exchange(const ExchangeId& id, int rank, int size, uint64_t gpu);
  /// Tells the others that this rank has left.
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  /// False if the id's memory has gone.
  bool open() const { return shared_ != nullptr; }
  bool all_joined() const;
  bool device_used_twice() const;

  /// Starts a round with this rank's part, of at most kSlotBytes.
  void publish(const Signature& signature, const void* data, size_t bytes);
  /// Whether every rank has published in this round. Reports ranks whose signatures differ.
  bool round_complete() const;
  /// A rank's part of the completed round.
  const std::byte* slot(int rank) const;

  /// Whether another rank is waiting in a round that this one has not started.
  bool awaited() const;
  /// Marks this rank as closing, and says whether every other is too, or has gone.
  bool all_closing();
  /// A rank that has left or died without joining this rank's round, or -1.
  int lost_rank() const;

 private:
  struct Shared;
  Shared* shared_ = nullptr;
  ExchangeId id_;
  int rank_, size_;
};

}  // namespace wg::emu
