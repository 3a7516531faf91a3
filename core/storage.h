// The memory behind tensors, with a count of the writes to it. Internal.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include <widegrad/core/allocator.h>
#include <widegrad/core/lender.h>
#include <widegrad/core/shapes_only.h>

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

/// Stands for a Block under ShapesOnly. Code that asks for its memory gets pages of zeros, mapped only then.
class Placeholder : Scoped {
 public:
  Placeholder(int64_t bytes, Device device);
  ~Placeholder();

  std::byte* data() const;

 private:
  std::shared_ptr<ShapesOnly::Counts> counts_;
  int64_t bytes_;
  mutable std::byte* zeros_ = nullptr;
};

class Storage {
 public:
  Storage(int64_t bytes, Device device, Block::Kind kind = Block::Kind::ordinary) : bytes_(bytes) {
    if (shapes_only()) {
      placeholder_.emplace(bytes, device);
    } else {
      block_.emplace(bytes, device, kind);
    }
  }

  /// A part of `parent`. It sees the parent's writes, but not those of other parts.
  Storage(std::shared_ptr<Storage> parent, int64_t offset, int64_t bytes)
      : parent_(std::move(parent)), offset_(offset), bytes_(bytes) {}

  Storage(std::shared_ptr<Lender> lender, int64_t bytes) : lender_(std::move(lender)), bytes_(bytes) {}

  std::byte* data() const {
    if (block_) return block_->data();
    if (lender_) return lender_->data();
    return placeholder_ ? placeholder_->data() : parent_->data() + offset_;
  }
  int64_t bytes() const { return bytes_; }
  bool is_part() const { return parent_ != nullptr; }
  /// That of the whole which this is a part of, and where in it this starts.
  const std::shared_ptr<Lender>& lender() const { return parent_ ? parent_->lender() : lender_; }
  int64_t offset() const { return parent_ ? parent_->offset() + offset_ : 0; }
  void record_stream(Stream stream) {
    if (block_) block_->record_stream(stream);
    if (parent_) parent_->record_stream(stream);
  }

  /// See Tensor::labels().
  std::shared_ptr<Storage> labels;

  void count_write() { writes_.fetch_add(1, std::memory_order_relaxed); }
  uint64_t version() const {
    return writes_.load(std::memory_order_relaxed) + (parent_ ? parent_->version() : 0);
  }

 private:
  // One of these four.
  std::optional<Block> block_;
  std::optional<Placeholder> placeholder_;
  std::shared_ptr<Lender> lender_;
  std::shared_ptr<Storage> parent_;
  int64_t offset_ = 0;
  int64_t bytes_;
  std::atomic<uint64_t> writes_ = 0;
};

}  // namespace wg::detail
