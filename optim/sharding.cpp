#include <algorithm>
#include <utility>

#include <widegrad/autograd/leaves.h>
#include <widegrad/optim/gradients.h>
#include <widegrad/optim/matrices.h>
#include <widegrad/optim/offload.h>
#include <widegrad/optim/shards.h>

namespace wg::optim {
namespace {

/// The most that gathered weights take.
int64_t gathered_bytes(const dist::Layout& layout, DType dtype) {
  std::vector<int64_t> blocks(layout.blocks + 1);
  for (const dist::Bucket& bucket : layout.buckets)
    blocks[bucket.block] += bucket.elements * size_of(bucket.dtype.value_or(dtype));
  std::sort(blocks.begin() + 1, blocks.end(), std::greater());
  // Those that are kept, the one that has just come into use, and the next.
  blocks.resize(1 + dist::Rounds::kKeptBlocks + 2);
  int64_t total = 0;
  for (const int64_t bytes : blocks) total += bytes;
  return total;
}

/// The most that buckets take on their way to the shards, if they complete in order. This follows
/// ShardedGradients.
int64_t reduced_bytes(const dist::Layout& layout, bool offloaded) {
  const int64_t lag = detail::reduction_lag(layout);
  const auto bytes = [](const dist::Bucket* bucket) {
    return bucket->elements * size_of(bucket->grad_dtype);
  };
  std::vector<const dist::Bucket*> order;
  for (const dist::Bucket& bucket : layout.buckets) {
    if (!bucket.frozen) order.push_back(&bucket);
  }
  // An embedding that the head is tied to is written first and completed last.
  const bool tied = order.size() > 1 && order.back()->block == 0 && bytes(order.back()) > 2 * bytes(order[0]);
  int64_t most = 0, reducing = 0, leaving = 0, behind = 0;
  for (size_t next = 0, oldest = 0; next < order.size(); ++next) {
    reducing += bytes(order[next]);
    behind += order[next]->elements;
    const int64_t held = tied && next + 1 < order.size() ? bytes(order.back()) : 0;
    most = std::max(most, held + reducing + (offloaded ? reducing / layout.ranks + leaving : 0));
    if (behind - order[oldest]->elements >= lag) leaving = 0;
    for (; behind - order[oldest]->elements >= lag; ++oldest) {
      behind -= order[oldest]->elements;
      reducing -= bytes(order[oldest]);
      leaving += bytes(order[oldest]);
    }
  }
  return most;
}

/// A bucket of matrices, a rank's share of a round, and the work on a stack: Muon takes 4 bytes for each
/// element of a long matrix, and 10 for a square one's.
int64_t matrix_bytes(const dist::Layout& layout, const std::vector<Rule>& rules, Device device) {
  int64_t most = 0;
  for (const std::vector<size_t>& round : detail::matrix_rounds(layout, rules, device)) {
    int64_t bucket = 0, all = 0, largest = 0, width = 0;
    for (const size_t b : round) {
      const dist::Bucket& each = layout.buckets[b];
      bucket = std::max(bucket, each.elements);
      all += each.elements;
      width = std::max<int64_t>(width, size_of(rules[each.rule].matrix_dtype));
      for (const size_t p : each.parameters) largest = std::max(largest, layout.parameters[p].shape.numel());
    }
    const int64_t share = std::max(bucket, all / layout.ranks);
    most = std::max(most, (bucket + share) * width +
                              std::max(4 * largest, 10 * std::min(share, detail::most_stacked(device))));
  }
  return most;
}

}  // namespace

void Sharding::validate() const {
  WG_REQUIRE(zero >= 1 && zero <= 3, "optimizer: there is no ZeRO stage {}; choose 1, 2 or 3", zero);
}

Footprint footprint(const dist::Layout& layout, const Recipe& recipe, const std::vector<Rule>& rules,
                    Sharding sharding, Device device) {
  sharding.validate();
  const bool offloaded = sharding.offload && device.is_cuda();
  Footprint result;
  StateBytes& sharded = offloaded ? result.host : result.device;
  int64_t slice = 0, chunks = 0;
  for (size_t b = 0; b < layout.buckets.size(); ++b) {
    const dist::Bucket& bucket = layout.buckets[b];
    const int64_t shard = layout.shard_elements(b), before = result.host.total();
    const auto add = [&](int64_t StateBytes::*kind, int64_t width, bool is_sharded) {
      StateBytes& home = is_sharded ? sharded : result.device;
      home.*kind += width * (is_sharded ? shard : bucket.elements);
    };
    const Recipe own = recipe.with_own(bucket.dtype);
    add(&StateBytes::weights, size_of(own.param_dtype), sharding.zero >= 3);
    if (bucket.frozen) continue;
    add(&StateBytes::grads, size_of(bucket.grad_dtype), sharding.zero >= 2);
    sharded.master += own.master_bytes(shard);
    sharded.moments += std::ssize(rules.at(bucket.rule).moments) * own.moment_bytes(shard);
    const int64_t per_slot = (result.host.total() - before) / (shard / dist::kSlotElements);
    slice = std::max(slice, per_slot * (std::min(shard, detail::kSliceElements) / dist::kSlotElements));
    chunks += shard / kernels::kChunkElements;
  }
  const int64_t in_pass = (sharding.zero >= 3 ? gathered_bytes(layout, recipe.param_dtype) : 0) +
                          (sharding.zero >= 2 ? reduced_bytes(layout, offloaded) : 0);
  const int64_t in_update = detail::kSlicesInFlight * slice + matrix_bytes(layout, rules, device);
  result.buffers = std::max(in_pass, in_update) + chunks * int64_t{sizeof(kernels::Chunk) + sizeof(float)};
  return result;
}

void shard_weights(const std::vector<NamedParameter>& parameters, DType dtype,
                   const std::shared_ptr<dist::Communicator>& communicator, bool offload) {
  WG_REQUIRE(communicator != nullptr && is_float(dtype),
             "shard_weights: needs a communicator and a float dtype");
  std::vector<dist::ParameterSpec> specs;
  std::vector<Variable> variables;
  for (const auto& [name, variable] : detail::distinct_parameters(parameters)) {
    WG_REQUIRE(variable.device() == communicator->device(),
               "shard_weights: '{}' is on {}, but the run is on {}", name, variable.device(),
               communicator->device());
    specs.push_back(
        {.name = name, .shape = variable.shape(), .frozen = true, .dtype = variable.kept_dtype()});
    variables.push_back(variable);
  }
  const dist::Layout layout(std::move(specs), communicator->size(), dist::kDefaultBucketElements, true);
  const auto rounds = std::make_shared<dist::Rounds>(layout, communicator);
  // The parameters keep the store alive.
  const detail::Shards moved(layout, variables, *communicator, {.param_dtype = dtype}, {}, offload,
                             detail::sharded_weights(layout, dtype, rounds, offload, true));
}

void with_weights(const std::vector<NamedParameter>& parameters, const dist::Communicator& communicator,
                  const std::function<void()>& work) {
  dist::Rounds* rounds = nullptr;
  for (size_t p = 0; p < parameters.size() && rounds == nullptr; ++p)
    rounds = detail::rounds_of(wg::detail::stored_value(parameters[p].variable));
  if (rounds == nullptr || &rounds->communicator() != &communicator) return work();

  rounds->settle(dist::Rounds::Reason::weights);
  // Rounds have no reductions meanwhile.
  const wg::detail::ScopeExit resume(
      [rounds, reducer = std::exchange(rounds->reducer, nullptr)] { rounds->reducer = reducer; });
  std::exception_ptr failure;
  try {
    work();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  try {
    rounds->settle(dist::Rounds::Reason::weights);
  } catch (const Error&) {
    if (!failure) throw;
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace wg::optim
