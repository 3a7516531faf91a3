// The GPU's update kernel: one block per chunk unscales, clips, applies the rule and casts, in one pass.
#pragma once

#include <utility>

#include <widegrad/kernels/cuda/access.cuh>
#include <widegrad/kernels/cuda/block.cuh>
#include <widegrad/kernels/cuda/moment_codes.cuh>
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
        master_in_(format_ == Master::split ? Reader::of_int16(update.master)
                                            : Reader(format_ == Master::byte ? Tensor() : update.master)),
        weights_out_(update.weights),
        master_out_(format_ == Master::split || format_ == Master::byte ? Tensor() : update.master),
        low_(format_ == Master::split ? output<int16_t>(update.master) : nullptr),
        byte_(format_ == Master::byte ? in_place<int8_t>(update.master) : nullptr) {}

  struct Raw {
    RawPack weights, master;
  };
  __device__ __forceinline__ Raw fetch(int64_t at, int64_t count) const {
    return {weights_in_.fetch(at, count),
            byte_ != nullptr && count > 0 ? fetch_bytes(byte_ + at) : master_in_.fetch(at, count)};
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
    if (format_ == Master::byte)
      return make_pack([&](int i) { return join_byte(weights[i], byte_of(raw.master, i)); });
    const Pack rest = master_in_.widen(raw.master);
    return make_pack([&](int i) { return weights[i] + rest[i]; });
  }

  /// Stores the pack at element `begin` of a chunk, and returns the values as memory now holds them.
  __device__ __forceinline__ Pack store(const Chunk& chunk, int64_t begin, const Pack& values,
                                        int64_t step) const {
    const int64_t at = chunk.offset + begin, count = chunk.count - begin;
    if (format_ == Master::byte) {
      const uint32_t noise = element_noise(chunk.noise(step, kMaxMoments), static_cast<uint32_t>(begin));
      const Pack precise =
          make_pack([&](int i) { return round_to_byte(values[i], rounding_, element_noise(noise, i)); });
      store_bytes(byte_ + at, [&](int i) { return split_byte(precise[i]); });
      weights_out_.overwrite(at, count, make_pack([&](int i) { return split_high(precise[i]); }));
      return precise;
    }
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
  int8_t* byte_;
};

/// A moment in a float dtype, used as a CodedMoment is.
struct FloatMoment : Reader {
  FloatMoment() = default;
  FloatMoment(const Tensor& moment, const Tensor& /*scales*/) : Reader(moment), out(moment) {}
  __device__ __forceinline__ void overwrite(int64_t at, int64_t count, const Pack& pack,
                                            uint32_t /*noise*/) const {
    out.overwrite(at, count, pack);
  }

  Writer out;
};

template <class Moment>
struct UpdateOperands {
  PreciseWeights weights;
  Reader grads;
  const Chunk* chunks;
  const Control* control;
  const float* lr;
  Tally<float>* tallies;
  int64_t tally_stride;
  bool clipped;
  Moment moments[kMaxMoments];
};

template <class Moment, class Rule, size_t... I>
__global__ void __launch_bounds__(kThreads) update_kernel(UpdateOperands<Moment> x, Rule rule) {
  constexpr bool kCoded = std::is_same_v<Moment, CodedMoment>;
  const Control control = *x.control;
  if (control.skipped_in_row > 0) return;
  const Chunk chunk = x.chunks[blockIdx.x];
  const RuleStep step = {control.steps, *x.lr * chunk.lr_scale, chunk.weight_decay};
  prepare_rule(rule, step);
  const bool measured = x.tallies != nullptr && (blockIdx.x + control.steps) % x.tally_stride == 0;
  const float grad_factor = x.clipped ? 1 : control.grad_factor;

  [[maybe_unused]] const uint32_t noise[] = {(kCoded ? chunk.noise(step.number, I) : 0)..., 0};
  // The threads of a warp agree on their groups' scales, so they stay in the loop together.
  const int64_t end = kCoded ? chunk.count + threadIdx.x % kWarp * kPack : chunk.count;

  Tally<float> tally;
  for (int64_t begin = threadIdx.x * kPack; begin < end; begin += blockDim.x * kPack) {
    const int64_t at = chunk.offset + begin, count = chunk.count - begin;
    // The gradient comes last in both arrays, so that neither is empty for a rule without moments.
    const PreciseWeights::Raw raw_weights = x.weights.fetch(at, count);
    const RawPack raw[] = {x.moments[I].fetch(at, count)..., x.grads.fetch(at, count)};
    Pack state[] = {x.moments[I].widen(raw[I])..., x.grads.widen(raw[sizeof...(I)])};
    const Pack& grads = state[sizeof...(I)];
    const Pack before = x.weights.widen(raw_weights);

    const Pack change =
        make_pack([&](int i) { return rule(step, before[i], grads[i] * grad_factor, state[I][i]...); });
    (x.moments[I].overwrite(at, count, state[I], element_noise(noise[I], static_cast<uint32_t>(begin))), ...);
    if (kCoded && count <= 0) continue;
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

template <class Moment, class Rule, size_t... I>
void launch_update(const Update& u, const Rule& rule) {
  const UpdateOperands<Moment> operands = {PreciseWeights(u),
                                           Reader(u.grads),
                                           reinterpret_cast<const Chunk*>(input<uint8_t>(u.chunks)),
                                           reinterpret_cast<const Control*>(input<uint8_t>(u.control)),
                                           input<float>(u.lr),
                                           reinterpret_cast<Tally<float>*>(output<float>(u.tallies)),
                                           u.tally_stride,
                                           u.clipped,
                                           {Moment(u.moments[I], u.scales[I])...}};
  launch("update", update_kernel<Moment, Rule, I...>, chunk_grid(u.weights, u.chunks), operands, rule);
}

template <class Rule, size_t... I>
void update(const Update& u, const Rule& rule, std::index_sequence<I...> /*moments*/) {
  if constexpr (sizeof...(I) > 0) {
    if (u.scales[0].defined()) return launch_update<CodedMoment, Rule, I...>(u, rule);
  }
  launch_update<FloatMoment, Rule, I...>(u, rule);
}

}  // namespace wg::kernels::cuda
