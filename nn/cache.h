// What a model remembers of a text while it generates. Each block keeps what its own layers need.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include <widegrad/autograd/variable.h>

namespace wg::nn {

/// One block's memory. Each call has a place of its own, so a block makes the same calls, in the same order,
/// in every pass.
class LayerCache {
 public:
  /// Adds x [batch, T, ...] to what this call was given for the earlier tokens, and returns all of it as
  /// [batch, start + T, ...]. It is for keys, values and their like.
  Tensor append(const Variable& x);
  /// A tensor that the layer writes in place, and that is zero before a text's first token. It is for a state
  /// that sums up the tokens.
  Tensor state(const Shape& shape, DType dtype, Device device);

 private:
  friend class KvCache;
  struct Place {
    Tensor tensor;
    bool is_state = false;
  };
  Place& next_place(const Shape& shape, DType dtype, Device device, bool is_state);

  std::deque<Place> places_;
  size_t calls_ = 0;
  int64_t start_ = 0, tokens_ = 0, capacity_ = 0;
};

/// The tokens that a model has seen, so that it can go on from them without running them again.
class KvCache {
 public:
  /// For up to `capacity` tokens per sequence. Memory is taken on first use.
  explicit KvCache(int64_t capacity);
  /// There are no copies, which would overwrite each other's keys.
  KvCache(KvCache&&) = default;
  KvCache& operator=(KvCache&&) = default;

  int64_t capacity() const { return capacity_; }
  int64_t length() const { return length_; }
  /// Forgets the tokens and keeps the memory.
  void clear() { length_ = 0; }
  /// Forgets all but the first `length` tokens.
  void truncate(int64_t length);
  /// Raises the capacity to at least this, and keeps the tokens.
  void reserve(int64_t capacity) { capacity_ = std::max(capacity_, capacity); }
  /// A state cannot be cut back. So after a cut, or a pass that threw, the next pass first runs the tokens
  /// that were kept again. This says whether it will.
  bool replays() const { return length_ > 0 && states_at_ != length_ && has_states(); }

  // For a batch of texts that end at different times. These need tensors whose first dimension is the batch.
  /// The memory of each text, or none if the `batch` texts cannot be told apart in that way.
  std::optional<int64_t> bytes_per_row(int64_t batch);
  /// Makes that many copies of its one text.
  void repeat(int64_t batch);
  /// The last text takes this one's place.
  void drop_row(int64_t row);

 private:
  friend class LanguageModel;
  friend class Pass;
  bool has_states() const;
  /// Calls `visit` with each tensor, and with the part of it that is in use.
  void for_each_tensor(const std::function<void(Tensor& all, const Tensor& used)>& visit);
  /// Says that what is computed for a text of `length` tokens is void on the other side of `border`, as it is
  /// under LongRoPE.
  void holds_only_on_this_side(int64_t border, int64_t length);
  bool holds_for(int64_t length) const { return length_ == 0 || (length > above_ && length <= up_to_); }
  /// Has `pass` run the tokens from the start.
  void replay(const std::function<void(const Tensor&)>& pass);
  void begin_pass();
  LayerCache& ready(LayerCache& layer, int64_t tokens) const;
  LayerCache& layer(size_t block, int64_t tokens);
  void end_pass(const Tensor& tokens, size_t blocks);

  int64_t capacity_;
  int64_t length_ = 0;
  int64_t states_at_ = 0;  // the tokens that the states sum up, or -1 during a pass
  std::deque<LayerCache> layers_;
  int64_t above_ = 0, up_to_ = INT64_MAX;  // the lengths of text for which the layers' memory holds
  LayerCache tokens_;                      // only if they may have to run again
};

}  // namespace wg::nn
