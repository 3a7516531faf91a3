#include <algorithm>
#include <utility>

#include <widegrad/autograd/leaves.h>
#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/optim/lazy_pieces.h>
#include <widegrad/optim/offload.h>
#include <widegrad/optim/shards.h>

namespace wg::optim::detail {

using wg::detail::stored_value;

Shards::Shards(const dist::Layout& layout, const std::vector<Variable>& parameters,
               dist::Communicator& communicator, const Recipe& recipe, const std::vector<Rule>& rules,
               bool offload, std::shared_ptr<WeightStore> weights)
    : layout_(layout),
      parameters_(parameters),
      communicator_(communicator),
      recipe_(recipe),
      weights_(std::move(weights)),
      buckets_(layout.buckets.size()),
      homes_(parameters.size()) {
  const Device device = communicator.device();
  // Lazy parameters need no broadcast, so the ranks have to agree on which those are.
  std::string lazy(parameters.size(), '0');
  for (size_t p = 0; p < lazy.size(); ++p)
    lazy[p] = kernels::is_lazy(stored_value(parameters[p])) ? '1' : '0';
  const std::vector<std::string> all = communicator.all_gather_text(lazy, "lazy weights");
  if (std::ranges::count(all, all[0]) != std::ssize(all)) lazy.assign(lazy.size(), '0');

  LazyPieces lazy_pieces(layout, communicator);
  for (size_t b = 0; b < buckets_.size(); ++b) {
    WeightBucket& bucket = buckets_[b];
    const WeightStore::Bucket memory = weights_->allocate(b);
    bucket.weights = memory.whole;
    bucket.shards = {memory.shard, {}};
    if (const Master master = this->recipe(b).master; master != Master::none && !layout.buckets[b].frozen) {
      bucket.shards[kMasterKind] =
          make_shard(layout.shard_elements(b), kernels::master_dtype(master), device, offload);
    }
    for (const size_t p : layout.buckets[b].parameters) {
      homes_[p].weights = bucket.weights.carve(layout.slots[p].offset, layout.parameters[p].shape);
      if (lazy[p] == '0') {
        move_in(p, 0);
        continue;
      }
      if (const Tensor values = lazy_pieces.make(p, parameters[p]); values.defined()) store(p, values);
      parameters[p].set_value(homes_[p].weights);
    }
    publish(b);
    // Pieces come in many sizes, and the cache would keep a block of each.
    empty_cache(Device::cpu());
  }
  wait();
  // The parameters' old memory goes back before moments and gradients take theirs, which keeps the peak low.
  communicator.synchronize("initial weights");
  if (lazy.find('1') != std::string::npos) lazy_pieces.require_agreement();
  empty_cache(device);
  for (size_t b = 0; b < buckets_.size(); ++b) {
    const size_t moments = layout.buckets[b].frozen ? 0 : rules[layout.buckets[b].rule].moments.size();
    const auto add_each = [&](int64_t elements, DType dtype) {
      for (size_t k = 0; k < moments; ++k)
        buckets_[b].shards.push_back(make_shard(elements, dtype, device, offload));
    };
    add_each(layout.shard_elements(b), recipe.moment_dtype);
    buckets_[b].first_scale_kind = buckets_[b].shards.size();
    if (recipe.moment_dtype == DType::int8)
      add_each(layout.shard_elements(b) / kernels::kMomentGroup, DType::bf16);
  }
}

Shards::~Shards() {
  if (weights_->is_sharded()) return;
  try {
    // Reading waits for the all-gathers, while their communicator is still there.
    for (size_t p = 0; p < parameters_.size(); ++p) {
      if (at_home(p)) parameters_[p].value();
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // An all-gather failed. Whoever reads the weights next is told.
  }
}

int64_t Shards::span_of(size_t parameter, size_t kind) const {
  // A piece begins on a group's border in its parameter, so the groups are the same on any layout.
  static_assert(dist::kSlotElements % kernels::kMomentGroup == 0);
  return kind < buckets_[layout_.slots[parameter].bucket].first_scale_kind ? 1 : kernels::kMomentGroup;
}

/// The part of this rank's shard that belongs to one parameter.
Tensor Shards::piece(size_t parameter, size_t kind) const {
  const Tensor& whole = shard(layout_.slots[parameter].bucket, kind);
  const dist::Piece own = layout_.piece(parameter, communicator_.rank());
  const int64_t span = span_of(parameter, kind);
  return whole.defined() ? whole.slice(0, own.offset / span, ceil_div(own.offset + own.count, span))
                         : Tensor();
}

/// Stores this rank's piece, which is not empty, from flat values on any device.
void Shards::store(size_t parameter, const Tensor& values) const {
  const Tensor weights = piece(parameter, kWeightKind), master = piece(parameter, kMasterKind);
  const auto beside_values = [&](const Tensor& home) {
    const bool apart = home.defined() && home.device() != values.device();
    return apart ? Tensor::empty(home.shape(), home.dtype(), values.device()) : home;
  };
  const Tensor near_weights = beside_values(weights), near_master = beside_values(master);
  kernels::store_precise(near_weights, near_master, format(layout_.slots[parameter].bucket), values);
  if (weights.device() != values.device()) weights.copy_from(near_weights);
  if (master.defined() && master.device() != values.device()) master.copy_from(near_master);
}

/// Stores this rank's piece of rank `root`'s values. publish() then fills in the other pieces.
void Shards::move_in(size_t parameter, int root) {
  const Variable& variable = parameters_[parameter];
  const Device device = communicator_.device();
  const Tensor values = Tensor::empty({variable.numel()}, DType::fp32, device);
  // Only the root's values matter. But reading another optimizer's sharded weights takes every rank.
  if (communicator_.rank() == root || !at_home(parameter))
    kernels::copy_into(values.view(variable.shape()), kernels::values_of(variable.value()).to(device));
  variable.set_value(homes_[parameter].weights);
  communicator_.broadcast(values, root, "initial weights").wait();
  const dist::Piece own = layout_.piece(parameter, communicator_.rank());
  if (own.count > 0) store(parameter, values.slice(0, own.first, own.first + own.count));
}

void Shards::publish(size_t bucket) {
  const dist::Work gather = weights_->publish(bucket, buckets_[bucket].weights);
  buckets_[bucket].gather = gather;
  for (const size_t p : layout_.buckets[bucket].parameters) {
    homes_[p].version = homes_[p].weights.version();
    parameters_[p].before_next_read([gather] { gather.wait(); });
  }
}

void Shards::wait() {
  for (WeightBucket& bucket : buckets_) std::exchange(bucket.gather, {}).wait();
  for (size_t p = 0; p < parameters_.size(); ++p) parameters_[p].before_next_read({});
}

bool Shards::at_home(size_t parameter) const {
  return kernels::is_same_view(stored_value(parameters_[parameter]), homes_[parameter].weights);
}

bool Shards::changed(size_t parameter) const {
  return !at_home(parameter) || homes_[parameter].weights.version() != homes_[parameter].version;
}

void Shards::require_unchanged() const {
  for (size_t p = 0; p < parameters_.size(); ++p) {
    const dist::ParameterSpec& spec = layout_.parameters[p];
    WG_REQUIRE(
        !changed(p),
        "optimizer: '{}' was written or replaced behind the optimizer's back, and its master would undo "
        "that; load weights before building the optimizer, or call adopt_weights() on every rank",
        spec.name);
    WG_REQUIRE(parameters_[p].requires_grad() != spec.frozen,
               "optimizer: '{}' was {} after the optimizer was built; build a new one", spec.name,
               spec.frozen ? "thawed" : "frozen");
  }
}

void Shards::adopt() {
  wait();
  std::string mine(parameters_.size(), '0');
  for (size_t p = 0; p < parameters_.size(); ++p) mine[p] = !at_home(p) ? 'r' : changed(p) ? 'w' : '-';
  const std::vector<std::string> all = communicator_.all_gather_text(mine, "changed weights");
  for (const std::string& flags : all) {
    const size_t written = flags.find('w');
    WG_REQUIRE(
        written == std::string::npos || !weights_->is_sharded(),
        "optimizer: '{}' was written, and at stage 3 that reaches only a passing copy; replace it with "
        "set_value(), or load weights before building the optimizer",
        layout_.parameters[written].name);
  }
  for (size_t b = 0; b < buckets_.size(); ++b) {
    for (const size_t p : layout_.buckets[b].parameters) {
      const auto root =
          std::ranges::find_if(all, [p](const std::string& flags) { return flags.at(p) != '-'; });
      if (root != all.end()) move_in(p, static_cast<int>(root - all.begin()));
    }
    publish(b);
  }
  wait();
}

std::vector<StatePiece> Shards::pieces(const StateHeader& header) const {
  std::vector<StatePiece> result;
  auto spec = header.parameters.begin();  // They are in the layout's order.
  for (size_t p = 0; p < parameters_.size() && spec != header.parameters.end(); ++p) {
    if (spec->name != layout_.parameters[p].name) continue;
    const dist::Piece own = layout_.piece(p, communicator_.rank());
    const std::vector<std::string> kinds = header.kinds(*spec++);
    for (size_t kind = 0; kind < buckets_[layout_.slots[p].bucket].shards.size() && own.count > 0; ++kind) {
      const Tensor values = piece(p, kind);
      if (values.defined())
        result.push_back({layout_.parameters[p].name, kinds[kind], own.first / span_of(p, kind), values});
    }
  }
  return result;
}

void Shards::load(const SavedState& saved, const StateHeader& header) {
  wait();
  communicator_.synchronize("loading optimizer state");  // The host writes offloaded shards itself.
  for (const StatePiece& own : pieces(header))
    saved.read_into(own.values, own.parameter, own.kind, own.first);
  saved.require_unchanged();
  for (size_t p = 0; p < parameters_.size(); ++p) parameters_[p].set_value(homes_[p].weights);
  for (size_t b = 0; b < buckets_.size(); ++b) publish(b);
  wait();
}

Tensor Shards::assemble(size_t parameter, size_t kind) {
  wait();
  const dist::Slot& slot = layout_.slots[parameter];
  const Tensor& own = shard(slot.bucket, kind);
  if (!own.defined()) return {};
  const Device device = communicator_.device();
  // No collective takes int16 or int8.
  const DType carrier = is_float(own.dtype()) ? own.dtype() : DType::int32;
  const int64_t span = span_of(parameter, kind);
  const Tensor all = Tensor::empty({layout_.buckets[slot.bucket].elements / span}, carrier, device);
  kernels::copy_into(communicator_.shard(all), own.to(device));
  communicator_.all_gather(all, "optimizer state").wait();
  communicator_.synchronize("optimizer state");
  const Tensor part = all.slice(0, slot.offset / span,
                                ceil_div(slot.offset + layout_.parameters[parameter].shape.numel(), span));
  Tensor result = Tensor::empty(part.shape(), own.dtype());
  kernels::copy_into(result, part.to(Device::cpu()));
  return result;
}

}  // namespace wg::optim::detail
