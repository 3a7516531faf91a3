#include <algorithm>

#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/record.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/nn/cache.h>

namespace wg::nn {
namespace {

constexpr const char* kOtherCalls =
    "the KV cache holds tokens of another batch size or model; clear() it. Or a block does not call append() "
    "and state() alike in every pass";

}  // namespace

/// The second dimension of what is appended may differ, since that is its room.
LayerCache::Place& LayerCache::next_place(const Shape& shape, DType dtype, Device device, bool is_state) {
  if (calls_ == places_.size()) places_.emplace_back();
  Place& place = places_[calls_++];
  const Tensor& old = place.tensor;
  if (old.defined() && place.is_state == is_state && old.dtype() == dtype && old.device() == device &&
      old.shape() == (is_state ? shape : shape.with(1, old.size(1))))
    return place;
  WG_REQUIRE(start_ == 0, "{}", kOtherCalls);
  return place = {Tensor::empty(shape, dtype, device), is_state};
}

Tensor LayerCache::append(const Variable& x) {
  WG_REQUIRE(x.rank() >= 2 && x.size(1) == tokens_,
             "a cache appends [batch, T, ...] for the {} tokens of a pass, got {}", tokens_, x.shape());
  WG_REQUIRE(!needs_grad({x}), "a cache carries no gradients; use it under NoGrad");
  const Shape room = x.shape().with(1, capacity_);
  Tensor& all = next_place(room, x.dtype(), x.device(), false).tensor;
  if (all.size(1) < capacity_) {
    const Tensor grown = Tensor::empty(room, x.dtype(), x.device());
    kernels::copy_into(grown.slice(1, 0, start_), all.slice(1, 0, start_));
    all = grown;
  }
  kernels::copy_into(all.slice(1, start_, start_ + x.size(1)), x.value());
  return all.slice(1, 0, start_ + x.size(1));
}

Tensor LayerCache::state(const Shape& shape, DType dtype, Device device) {
  const Tensor& tensor = next_place(shape, dtype, device, true).tensor;
  if (start_ == 0) kernels::fill(tensor, 0);
  return tensor;
}

KvCache::KvCache(int64_t capacity) : capacity_(capacity) {
  WG_REQUIRE(capacity > 0, "KvCache: the capacity has to be positive, got {}", capacity);
}

void KvCache::truncate(int64_t length) {
  WG_REQUIRE(length >= 0 && length <= length_, "KvCache: cannot keep {} of its {} tokens", length, length_);
  length_ = length;
}

bool KvCache::has_states() const {
  return std::ranges::any_of(layers_, [](const LayerCache& layer) {
    return std::ranges::any_of(layer.places_, &LayerCache::Place::is_state);
  });
}

void KvCache::for_each_tensor(const std::function<void(Tensor&, const Tensor&)>& visit) {
  const auto visit_layer = [&](LayerCache& layer) {
    for (auto& [tensor, is_state] : layer.places_)
      visit(tensor, is_state ? Tensor(tensor) : tensor.slice(1, 0, length_));
  };
  std::ranges::for_each(layers_, visit_layer);
  visit_layer(tokens_);
}

std::optional<int64_t> KvCache::bytes_per_row(int64_t batch) {
  int64_t bytes = 0;
  bool by_row = true;
  for_each_tensor([&](const Tensor& all, const Tensor& /*used*/) {
    by_row = by_row && all.rank() > 0 && all.size(0) == batch;
    bytes += all.nbytes() / batch;
  });
  return by_row ? std::optional(bytes) : std::nullopt;
}

void KvCache::repeat(int64_t batch) {
  for_each_tensor([&](Tensor& all, const Tensor& used) {
    all = Tensor::empty(all.shape().with(0, batch), all.dtype(), all.device());
    kernels::copy_into(all.rank() > 1 ? all.slice(1, 0, used.size(1)) : all, used);
  });
}

void KvCache::drop_row(int64_t row) {
  for_each_tensor([&](Tensor& all, const Tensor& used) {
    const int64_t last = all.size(0) - 1;
    if (row != last) kernels::copy_into(used.select(0, row), used.select(0, last));
    all = all.slice(0, 0, last);
  });
}

void KvCache::replay(const std::function<void(const Tensor&)>& pass) {
  const int64_t kept = length_;
  const Tensor tokens = kernels::clone(tokens_.places_.at(0).tensor.slice(1, 0, kept));
  const wg::detail::ScopeExit also_if_it_throws([&] { length_ = kept; });
  clear();
  pass(tokens);
}

void KvCache::holds_only_on_this_side(int64_t border, int64_t length) {
  length > border ? above_ = std::max(above_, border) : up_to_ = std::min(up_to_, border);
}

void KvCache::begin_pass() {
  states_at_ = -1;
  if (length_ == 0) std::tie(above_, up_to_) = std::pair(0, INT64_MAX);
}

LayerCache& KvCache::ready(LayerCache& layer, int64_t tokens) const {
  layer.calls_ = 0;
  layer.start_ = length_;
  layer.tokens_ = tokens;
  layer.capacity_ = capacity_;
  return layer;
}

LayerCache& KvCache::layer(size_t block, int64_t tokens) {
  if (block == layers_.size()) layers_.emplace_back();
  return ready(layers_[block], tokens);
}

void KvCache::end_pass(const Tensor& tokens, size_t blocks) {
  WG_REQUIRE(length_ == 0 || blocks == layers_.size(), "{}", kOtherCalls);
  layers_.resize(blocks);
  for (LayerCache& layer : layers_) {
    WG_REQUIRE(length_ == 0 || layer.calls_ == layer.places_.size(), "{}", kOtherCalls);
    layer.places_.resize(layer.calls_);
  }
  if (has_states() || above_ > 0 || up_to_ < INT64_MAX) ready(tokens_, tokens.size(1)).append(tokens);
  states_at_ = length_ += tokens.size(1);
}

}  // namespace wg::nn
