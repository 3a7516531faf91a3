// The GPU's update kernel: one block per chunk unscales, clips, applies the rule and casts, in one pass.
#pragma once

#include <utility>

#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/update.h>

namespace wg::kernels::cuda {

/// One block for each of a shard's chunks.
inline Grid chunk_grid(const Tensor& shard, const Tensor& chunks) {
  return {shard.device(), blocks_for(chunks.size(0), 1), threads_for(ceil_div(shard.numel(), kPack))};
}

/// A shard's weights and master, seen as one array of fp32 values.
class PreciseWeights {
 public:
  explicit PreciseWeights(const Update& update)
      : format_(update.format),
        rounding_(update.rounding),
        weights_in_(format_ == Master::fp32 ? Tensor() : update.weights),
        master_in_(format_ == Master::split ? Reader::of_int16(update.master) : Reader(update.master)),
        weights_out_(update.weights),
        master_out_(format_ == Master::split ? Tensor() : update.master),
        low_(format_ == Master::split ? output<int16_t>(update.master) : nullptr) {}

  struct Raw {
    RawPack weights, master;
  };
  __device__ __forceinline__ Raw fetch(int64_t at, int64_t count) const {
    return {weights_in_.fetch(at, count), master_in_.fetch(at, count)};
  }

  __device__ __forceinline__ Pack widen(const Raw& raw) const {
    if (format_ == Master::fp32) return master_in_.widen(raw.master);
    const Pack weights = weights_in_.widen(raw.weights);
    if (format_ == Master::none) return weights;
    if (format_ == Master::split) {
      return make_pack([&](int i) {
        return join_split(weights[i], static_cast<int16_t>(raw.master.word[i / 2] >> (i % 2 * 16)));
      });
    }
    const Pack rest = master_in_.widen(raw.master);
    return make_pack([&](int i) { return weights[i] + rest[i]; });
  }

  /// Stores the pack at element `begin` of a chunk, and returns the values as memory now holds them.
  __device__ __forceinline__ Pack store(const Chunk& chunk, int64_t begin, const Pack& values,
                                        int64_t step) const {
    const int64_t at = chunk.offset + begin, count = chunk.count - begin;
    Pack weights = values;
    if (format_ == Master::split) {
      const auto pair = [&](int i) {
        return float_to_bits(values[i + 1]) << 16 | (float_to_bits(values[i]) & 0xffffU);
      };
      *reinterpret_cast<uint4*>(low_ + at) = {pair(0), pair(2), pair(4), pair(6)};
      weights = make_pack([&](int i) { return split_high(values[i]); });
    } else if (rounding_ == Rounding::stochastic) {
      const RandomBits bits = chunk.key.bits((chunk.first + begin) / kPack, step);
      weights = make_pack([&](int i) { return round_to_bf16(values[i], rounding_noise(bits, i)); });
    }
    weights = weights_out_.store_rounded(at, count, weights);
    if (format_ == Master::none) return weights;
    if (format_ == Master::split) return values;
    const bool kahan = format_ == Master::kahan;
    const Pack master = master_out_.store_rounded(
        at, count, make_pack([&](int i) { return kahan ? values[i] - weights[i] : values[i]; }));
    return make_pack([&](int i) { return kahan ? weights[i] + master[i] : master[i]; });
  }

 private:
  Master format_;
  Rounding rounding_;
  Reader weights_in_, master_in_;
  Writer weights_out_, master_out_;
  int16_t* low_;
};

struct UpdateOperands {
  PreciseWeights weights;
  Reader grads;
  const Chunk* chunks;
  const Control* control;
  const float* lr;
  Tally<float>* tallies;
  int64_t tally_stride;
  bool clipped;
  Reader moments_in[kMaxMoments];
  Writer moments_out[kMaxMoments];
};

template <class Rule, size_t... I>
__global__ void __launch_bounds__(kThreads) update_kernel(UpdateOperands x, Rule rule) {
  const Control control = *x.control;
  if (control.skipped_in_row > 0) return;
  const Chunk chunk = x.chunks[blockIdx.x];
  const RuleStep step = {control.steps, *x.lr * chunk.lr_scale, chunk.weight_decay};
  prepare_rule(rule, step);
  const bool measured = x.tallies != nullptr && (blockIdx.x + control.steps) % x.tally_stride == 0;
  const float grad_factor = x.clipped ? 1 : control.grad_factor;

  Tally<float> tally;
  for (int64_t begin = threadIdx.x * kPack; begin < chunk.count; begin += blockDim.x * kPack) {
    const int64_t at = chunk.offset + begin, count = chunk.count - begin;
    // The gradient comes last in both arrays, so that neither is empty for a rule without moments.
    const PreciseWeights::Raw raw_weights = x.weights.fetch(at, count);
    const RawPack raw[] = {x.moments_in[I].fetch(at, count)..., x.grads.fetch(at, count)};
    Pack state[] = {x.moments_in[I].widen(raw[I])..., x.grads.widen(raw[sizeof...(I)])};
    const Pack& grads = state[sizeof...(I)];
    const Pack before = x.weights.widen(raw_weights);

    const Pack change =
        make_pack([&](int i) { return rule(step, before[i], grads[i] * grad_factor, state[I][i]...); });
    (x.moments_out[I].overwrite(at, count, state[I]), ...);
    const Pack after =
        x.weights.store(chunk, begin, make_pack([&](int i) { return before[i] + change[i]; }), step.number);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (measured && i < count) tally.add(change[i], after[i] - before[i]);
    }
  }
  if (measured) {
    tally = {block_sum(tally.updates), block_sum(tally.lost), block_sum(tally.intended),
             block_sum(tally.applied)};
  }
  if (x.tallies != nullptr && threadIdx.x == 0) x.tallies[blockIdx.x] = tally;
}

template <class Rule, size_t... I>
void update(const Update& u, const Rule& rule, std::index_sequence<I...> /*moments*/) {
  const UpdateOperands operands = {PreciseWeights(u),
                                   Reader(u.grads),
                                   reinterpret_cast<const Chunk*>(input<uint8_t>(u.chunks)),
                                   reinterpret_cast<const Control*>(input<uint8_t>(u.control)),
                                   input<float>(u.lr),
                                   reinterpret_cast<Tally<float>*>(output<float>(u.tallies)),
                                   u.tally_stride,
                                   u.clipped,
                                   {Reader(u.moments[I])...},
                                   {Writer(u.moments[I])...}};
  launch("update", update_kernel<Rule, I...>, chunk_grid(u.weights, u.chunks), operands, rule);
}

}  // namespace wg::kernels::cuda
