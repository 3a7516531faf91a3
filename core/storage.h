// The memory behind tensors, with a count of the writes to it. Internal.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include <widegrad/core/allocator.h>

namespace wg::detail {

/// An owned range of memory, which goes back to the cache when destroyed. A freed block is reused only by the
/// stream that allocated it, so reuse is ordered behind the work that last touched it.
class Block : Scoped {
 public:
  enum class Kind { ordinary, pinned };

  /// A pinned block is host memory that `device` can copy from and to without the host waiting.
  Block(int64_t bytes, Device device, Kind kind = Kind::ordinary);
  ~Block();

  std::byte* data() const { return data_; }
  /// Notes that `stream` also uses this memory, so reuse has to wait for it too.
  void record_stream(Stream stream);

 private:
  friend class Pool;
  class Pool* pool_;
  std::byte* data_ = nullptr;
  int64_t bytes_;
  int64_t capacity_ = 0;
  Stream stream_;
  std::vector<Stream> other_streams_;
};

class Storage {
 public:
  Storage(int64_t bytes, Device device, Block::Kind kind = Block::Kind::ordinary)
      : block_(std::in_place, bytes, device, kind), data_(block_->data()), bytes_(bytes) {}

  /// A part of `parent`. It sees the parent's writes, but not those of other parts.
  Storage(std::shared_ptr<Storage> parent, int64_t offset, int64_t bytes)
      : parent_(std::move(parent)), data_(parent_->data_ + offset), bytes_(bytes) {}

  std::byte* data() const { return data_; }
  int64_t bytes() const { return bytes_; }
  bool is_part() const { return parent_ != nullptr; }
  Block& block() { return parent_ ? parent_->block() : *block_; }

  void count_write() { writes_.fetch_add(1, std::memory_order_relaxed); }
  uint64_t version() const {
    return writes_.load(std::memory_order_relaxed) + (parent_ ? parent_->version() : 0);
  }

 private:
  std::optional<Block> block_;
  std::shared_ptr<Storage> parent_;
  std::byte* data_;
  int64_t bytes_;
  std::atomic<uint64_t> writes_ = 0;
};

}  // namespace wg::detail
