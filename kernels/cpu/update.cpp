#include <algorithm>
#include <numeric>

#include <widegrad/kernels/cpu/tiles.h>
#include <widegrad/kernels/cpu/update.h>

namespace wg::kernels::cpu {
namespace {

constexpr int64_t kUpdateTile = kMostGroups * kMomentGroup;
constexpr int64_t kChunksPerThread = 4;

std::span<const Chunk> chunk_table(const Tensor& chunks) {
  return {reinterpret_cast<const Chunk*>(chunks.bytes()), static_cast<size_t>(chunks.size(0))};
}

/// A shard's weights and master, seen as one array of fp32 values.
class PreciseWeights {
 public:
  explicit PreciseWeights(const Update& update)
      : format_(update.format),
        rounding_(update.rounding),
        weights_in_(update.weights),
        weights_out_(update.weights) {
    if (format_ == Master::split) {
      low_ = update.master.mutable_data<int16_t>();
    } else if (format_ == Master::byte) {
      high_ = update.weights.mutable_data<BFloat16>();
      byte_ = update.master.mutable_data<int8_t>();
    } else if (format_ != Master::none) {
      master_in_ = Reader(update.master);
      master_out_ = Writer(update.master);
    }
  }

  const float* view(int64_t at, int64_t n, float* scratch) const {
    if (format_ == Master::none) return weights_in_.view(at, n, scratch);
    if (format_ == Master::fp32) return master_in_.view(at, n, scratch);
    if (format_ == Master::byte) {
      for (int64_t ahead = at + kUpdateTile; ahead < at + kUpdateTile + n; ahead += 32) {
        __builtin_prefetch(high_ + ahead, 1);
        __builtin_prefetch(byte_ + ahead, 1);
      }
      simd().join_bytes(scratch, high_ + at, byte_ + at, n);
      return scratch;
    }
    weights_in_.load(at, n, scratch);
    if (format_ == Master::split) {
      for (int64_t i = 0; i < n; ++i) scratch[i] = join_split(scratch[i], low_[at + i]);
    } else {
      float rest[kUpdateTile];
      master_in_.load(at, n, rest);
      for (int64_t i = 0; i < n; ++i) scratch[i] += rest[i];
    }
    return scratch;
  }

  /// Stores elements from number `begin` of a chunk on, and spoils `values`.
  void store(const Chunk& chunk, int64_t begin, int64_t n, float* values, int64_t step) const {
    const int64_t at = chunk.offset + begin;
    if (format_ == Master::fp32) {
      master_out_.store(at, n, values);
    } else if (format_ == Master::split) {
      for (int64_t i = 0; i < n; ++i) {
        low_[at + i] = split_low(values[i]);
        values[i] = split_high(values[i]);
      }
    } else if (format_ == Master::byte) {
      return simd().split_bytes(high_ + at, byte_ + at, values, n, rounding_,
                                element_noise(chunk.noise(step, kMaxMoments), begin));
    } else if (rounding_ == Rounding::stochastic) {
      for (int64_t group = 0; group < n; group += 8) {
        const RandomBits bits = chunk.key.bits((chunk.first + begin + group) / 8, step);
        for (int i = 0; i < std::min<int64_t>(8, n - group); ++i) {
          values[group + i] = round_to_bf16(values[group + i], rounding_noise(bits, i));
        }
      }
    }
    weights_out_.store(at, n, values);
    if (format_ == Master::kahan) {
      float rounded[kUpdateTile];
      weights_in_.load(at, n, rounded);
      for (int64_t i = 0; i < n; ++i) values[i] -= rounded[i];
      master_out_.store(at, n, values);
    }
  }

 private:
  Master format_;
  Rounding rounding_;
  Reader weights_in_, master_in_;
  Writer weights_out_, master_out_;
  int16_t* low_ = nullptr;
  BFloat16* high_ = nullptr;
  int8_t* byte_ = nullptr;
};

/// A moment, which a rule changes in place: in its own memory if that is fp32, and otherwise in a copy.
class MomentArray {
 public:
  MomentArray(const Tensor& moment, const Tensor& scales) {
    if (scales.defined()) {
      codes_ = moment.mutable_data<int8_t>();
      scales_ = scales.mutable_data<BFloat16>();
    } else if (moment.dtype() == DType::fp32) {
      wide_ = moment.mutable_data<float>();
    } else {
      in_ = Reader(moment);
      out_ = Writer(moment);
    }
  }

  float* open(int64_t at, int64_t n, float* scratch) const {
    if (wide_ != nullptr) return wide_ + at;
    if (codes_ == nullptr) {
      in_.load(at, n, scratch);
      return scratch;
    }
    for (int64_t ahead = 0; ahead < n; ahead += 64) __builtin_prefetch(codes_ + at + kUpdateTile + ahead, 1);
    simd().decode_groups(scratch, codes_ + at, scales_ + at / kMomentGroup, ceil_div(n, kMomentGroup));
    std::fill(scratch + n, scratch + round_up(n, kMomentGroup), 0);
    return scratch;
  }
  void close(int64_t at, int64_t n, const float* values, uint32_t noise) const {
    if (codes_ != nullptr) {
      simd().encode_groups(codes_ + at, scales_ + at / kMomentGroup, values, ceil_div(n, kMomentGroup),
                           noise);
    } else if (wide_ == nullptr) {
      out_.store(at, n, values);
    }
  }

 private:
  Reader in_;
  Writer out_;
  float* wide_ = nullptr;
  int8_t* codes_ = nullptr;
  BFloat16* scales_ = nullptr;
};

}  // namespace

void update_tiles(const Update& update, const std::function<void(const UpdateTile&)>& rule) {
  const Control& control = *reinterpret_cast<const Control*>(update.control.bytes());
  if (control.skipped_in_row > 0) return;
  const float lr = *update.lr.data<float>();
  const PreciseWeights weights(update);
  const Reader grads(update.grads);
  std::vector<MomentArray> moments;
  for (size_t k = 0; k < kMaxMoments && update.moments[k].defined(); ++k)
    moments.emplace_back(update.moments[k], update.scales[k]);
  auto* tallies =
      update.tallies.defined() ? reinterpret_cast<Tally<float>*>(update.tallies.mutable_bytes()) : nullptr;

  const auto run_chunk = [&](const Chunk& chunk, bool measured) {
    struct {
      float weights[kUpdateTile], grads[kUpdateTile], moments[kMaxMoments][kUpdateTile];
      float changes[kUpdateTile], before[kUpdateTile], after[kUpdateTile];
    } scratch;
    Tally<float> tally;
    uint32_t noise[kMaxMoments] = {};
    for (int k = 0; k < kMaxMoments && update.scales[k].defined(); ++k)
      noise[k] = chunk.noise(control.steps, k);
    for (int64_t begin = 0; begin < chunk.count; begin += kUpdateTile) {
      const int64_t at = chunk.offset + begin, n = std::min(kUpdateTile, chunk.count - begin);
      UpdateTile tile = {{control.steps, lr * chunk.lr_scale, chunk.weight_decay},
                         n,
                         update.clipped ? 1 : control.grad_factor,
                         weights.view(at, n, scratch.weights),
                         grads.view(at, n, scratch.grads),
                         scratch.changes};
      for (size_t k = 0; k < moments.size(); ++k)
        tile.moments[k] = moments[k].open(at, n, scratch.moments[k]);
      tile.with_avx512 = update.scales[0].defined() && simd().is_avx512;
      rule(tile);
      for (size_t k = 0; k < moments.size(); ++k)
        moments[k].close(at, n, tile.moments[k], element_noise(noise[k], begin));

      if (measured) std::copy_n(tile.weights, n, scratch.before);
      for (int64_t i = 0; i < n; ++i) scratch.after[i] = tile.weights[i] + scratch.changes[i];
      weights.store(chunk, begin, n, scratch.after, control.steps);
      if (!measured) continue;
      const float* stored = weights.view(at, n, scratch.after);
      for (int64_t i = 0; i < n; ++i) tally.add(scratch.changes[i], stored[i] - scratch.before[i]);
    }
    return tally;
  };

  const std::span<const Chunk> chunks = chunk_table(update.chunks);
  parallel_for(std::ssize(chunks), kChunksPerThread, [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      const bool measured = tallies != nullptr && (c + control.steps) % update.tally_stride == 0;
      const Tally<float> tally = run_chunk(chunks[c], measured);
      if (tallies != nullptr) tallies[c] = tally;
    }
  });
}

void square_chunks(const Tensor& squares, const Tensor& grads, const Tensor& chunks) {
  const Reader reader(grads);
  const std::span<const Chunk> table = chunk_table(chunks);
  auto* out = squares.mutable_data<float>();
  parallel_for(std::ssize(table), kChunksPerThread, [&](int64_t begin, int64_t end) {
    constexpr int64_t kLanes = 32;  // Independent sums, which vectorise in a fixed order.
    float scratch[kChunkElements];
    for (int64_t c = begin; c < end; ++c) {
      const int64_t n = table[c].count, whole = n - n % kLanes;
      const float* x = reader.view(table[c].offset, n, scratch);
      float sums[kLanes] = {};
      for (int64_t i = 0; i < whole; i += kLanes) {
        prefetch_ahead(x + i);
        for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += x[i + lane] * x[i + lane];
      }
      float tail = 0;
      for (int64_t i = whole; i < n; ++i) tail += x[i] * x[i];
      out[c] = std::accumulate(sums, sums + kLanes, tail);
    }
  });
}

void total_rows(const Tensor& totals, const Tensor& rows) {
  const int64_t count = rows.size(0), columns = totals.numel();
  const auto* in = rows.data<float>();
  auto* out = totals.mutable_data<double>();
  for (int64_t j = 0; j < columns; ++j) {
    double total = 0;
    for (int64_t i = 0; i < count; ++i) total += in[i * columns + j];
    out[j] = total;
  }
}

void decide_step(const StepPolicy& policy, const Tensor& control, const Tensor& loss_scale,
                 const Tensor& squares) {
  policy.decide(*reinterpret_cast<Control*>(control.mutable_bytes()), *loss_scale.mutable_data<float>(),
                *squares.data<double>());
}

}  // namespace wg::kernels::cpu
