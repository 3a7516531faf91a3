// The matrix product's inner loops, which turn their operands into 4-byte words on the way into the cache.
// Only simd.cpp includes this, after simd_lanes.h and once per instruction set, so it has no include guard.
//
// A tile of c stays in registers. Its rows of a stay in the first-level cache while the panels of b stream
// past from the second.
#include <algorithm>

#include <hwy/cache_control.h>

#include <widegrad/kernels/cpu/simd.h>

HWY_BEFORE_NAMESPACE();
namespace wg::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTileRows = 6;
/// AVX2 has 16 vector registers, and the others 32.
constexpr int64_t kTileVectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;
constexpr int64_t kPanelWidth = kTileVectors * kLanes;
/// Rows of a that are packed together, which is enough to use whole cache lines of a transposed a.
constexpr int64_t kBandRows = 16 * kTileRows;
/// The words that kTileRows rows of a take once packed. The slack spreads rows over the cache's sets.
constexpr int64_t kStripRowStride = kPanelDepth + 16, kStripSize = kTileRows * kStripRowStride;

/// A word is one value, widened to fp32.
struct Widened {
  static constexpr int64_t kPerWord = 1;
  static constexpr DType kAsStored = DType::fp32;  ///< Rows of this dtype are words as they lie.

  template <class Body>
  static HWY_INLINE void visit(DType dtype, const Body& body) {
    visit_float(dtype, body);
  }
  /// The words of one row or column that has `left` more values of k from x on. Any others are 0.
  template <class T>
  static HWY_INLINE Floats along(const T* x, int64_t left) {
    return left >= kLanes ? load(x, kLanes) : load(x, left);
  }
  /// A word for each of `count` neighbouring rows or columns, whose values of k lie `stride` apart.
  template <class T>
  static HWY_INLINE Floats across(const T* x, int64_t /*stride*/, int64_t /*left*/, int64_t count) {
    return load(x, count);
  }
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return hn::MulAdd(a, b, sum); }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
/// A word is two bf16 values that follow each other in k. AVX512-BF16 adds both exact products to an fp32
/// sum in one instruction.
struct Paired {
  static constexpr int64_t kPerWord = 2;
  static constexpr DType kAsStored = DType::bf16;

  template <class Body>
  static HWY_INLINE void visit(DType /*dtype*/, const Body& body) {
    body(BFloat16{});
  }
  static HWY_INLINE Floats along(const BFloat16* x, int64_t left) {
    constexpr hn::Repartition<uint16_t, decltype(kFloats)> kPairs;
    return hn::BitCast(kFloats, left >= 2 * kLanes
                                    ? hn::LoadU(kPairs, &x->bits)
                                    : hn::MaskedLoad(hn::FirstN(kPairs, left), kPairs, &x->bits));
  }
  static HWY_INLINE Floats across(const BFloat16* x, int64_t stride, int64_t left, int64_t count) {
    const Floats first = from_bits(hn::PromoteTo(kWords, load_lanes(kHalves, &x->bits, count)));
    return left > 1 ? hn::Or(first, load(x + stride, count)) : first;
  }
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    // Highway 1.0 has no target with this instruction.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};
#endif

/// Fetches a block of a matrix into the cache in `steps` parts, so that the wait hides behind other work.
class Prefetcher {
 public:
  Prefetcher(const Matrix& x, int64_t rows, int64_t columns, int64_t steps) : run_(x.data) {
    const bool by_rows = x.column_stride == 1;
    runs_ = by_rows ? rows : columns;
    stride_ = (by_rows ? x.row_stride : x.column_stride) * size_of(x.dtype);
    run_bytes_ = (by_rows ? columns : rows) * size_of(x.dtype);
    lines_per_step_ = runs_ * (run_bytes_ / kLine + 2) / steps + 1;
  }

  HWY_INLINE void step() {
    for (int64_t i = 0; i < lines_per_step_ && runs_ > 0; ++i) {
      hwy::Prefetch(run_ + std::min(offset_, run_bytes_ - 1));
      if (offset_ < run_bytes_) {
        offset_ += kLine;
      } else if (--runs_ > 0) {
        offset_ = 0;
        run_ += stride_;
      }
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  const std::byte* run_;
  int64_t runs_, stride_, run_bytes_, lines_per_step_, offset_ = 0;
};

/// panel[l][j] = rows[j][l], for four rows.
HWY_INLINE void transpose_four(float* panel, const float (&rows)[4][kLanes], int64_t count) {
  int64_t l = 0;
#if HWY_TARGET != HWY_SCALAR
  constexpr hn::Full128<float> kQuad;
  for (; l + 4 <= count; l += 4) {
    const auto r0 = hn::LoadU(kQuad, rows[0] + l), r1 = hn::LoadU(kQuad, rows[1] + l);
    const auto r2 = hn::LoadU(kQuad, rows[2] + l), r3 = hn::LoadU(kQuad, rows[3] + l);
    const auto low02 = hn::InterleaveLower(kQuad, r0, r2), high02 = hn::InterleaveUpper(kQuad, r0, r2);
    const auto low13 = hn::InterleaveLower(kQuad, r1, r3), high13 = hn::InterleaveUpper(kQuad, r1, r3);
    hn::StoreU(hn::InterleaveLower(kQuad, low02, low13), kQuad, panel + l * kPanelWidth);
    hn::StoreU(hn::InterleaveUpper(kQuad, low02, low13), kQuad, panel + (l + 1) * kPanelWidth);
    hn::StoreU(hn::InterleaveLower(kQuad, high02, high13), kQuad, panel + (l + 2) * kPanelWidth);
    hn::StoreU(hn::InterleaveUpper(kQuad, high02, high13), kQuad, panel + (l + 3) * kPanelWidth);
  }
#endif
  for (; l < count; ++l) {
    for (int j = 0; j < 4; ++j) panel[l * kPanelWidth + j] = rows[j][l];
  }
}

template <class Word>
void pack(float* panels, const Matrix& b, int64_t k, int64_t n) {
  constexpr int64_t kPer = Word::kPerWord;
  const int64_t row_stride = b.row_stride, column_stride = b.column_stride, words = (k + kPer - 1) / kPer,
                whole = n / kPanelWidth * kPanelWidth;
  if (whole < n) std::fill_n(panels + whole * words, words * kPanelWidth, 0.0F);
  Word::visit(b.dtype, [&](auto element) WG_LANES {
    const auto* x = reinterpret_cast<const decltype(element)*>(b.data);
    const auto at = [=](int64_t word, int64_t j) {
      return panels + (j & -kPanelWidth) * words + word * kPanelWidth + (j & (kPanelWidth - 1));
    };
    if (column_stride == 1) {
      // A few rows at a time, so that neither the reads nor the writes all fall in one cache set.
      for (int64_t first = 0; first < k; first += 8) {
        if (first + 24 <= k) Prefetcher(b.from(first + 16, 0), 8, n, 1).step();
        each(n, [=](int64_t j, int64_t c) WG_LANES {
          for (int64_t l = first; l < std::min(k, first + 8); l += kPer) {
            store(at(l / kPer, j), kLanes, Word::across(x + l * row_stride + j, row_stride, k - l, c));
          }
        });
      }
      return;
    }
    // Sixteen columns at a time, which fill whole cache lines of a panel.
    for (int64_t first = 0; first < n; first += 16) {
      Prefetcher next(b.from(0, first + 16 < n ? first + 16 : 0), k,
                      std::clamp<int64_t>(n - first - 16, 0, 16), (words + kLanes - 1) / kLanes);
      each(words, [&](int64_t word, int64_t c) WG_LANES {
        const int64_t l = word * kPer;
        next.step();
        for (int64_t j = first; j < std::min(n, first + 16); j += 4) {
          float rows[4][kLanes];
          // Past the last column, the panel's padding repeats it.
          for (int i = 0; i < 4; ++i)
            store(rows[i], kLanes, Word::along(x + std::min(j + i, n - 1) * column_stride + l, k - l));
          transpose_four(at(word, j), rows, c);
        }
      });
    }
  });
}

/// Packs a [m, k] into strips of kTileRows rows, which keep its orientation.
template <class Word>
void pack_band(float* strips, const Matrix& a, int64_t m, int64_t k) {
  constexpr int64_t kPer = Word::kPerWord;
  const int64_t row_stride = a.row_stride, column_stride = a.column_stride;
  if (m % kTileRows != 0) std::fill_n(strips + m / kTileRows * kStripSize, kStripSize, 0.0F);
  Word::visit(a.dtype, [&](auto element) WG_LANES {
    const auto* x = reinterpret_cast<const decltype(element)*>(a.data);
    if (column_stride == 1) {
      for (int64_t i = 0; i < m; ++i) {
        for (int64_t l = 0; l < k; l += kPer * kLanes) {
          store(strips + i * kStripRowStride + l / kPer, kLanes, Word::along(x + i * row_stride + l, k - l));
        }
      }
      return;
    }
    // A few words of every row at a time, which are then dealt out to the strips. Each copy spills past its
    // kTileRows places, onto those that the next one fills.
    constexpr int64_t kWordsAtOnce = 8, kCopied = 8;
    alignas(64) float words[kWordsAtOnce][kBandRows + 16] = {};
    for (int64_t first = 0; first < k; first += kWordsAtOnce * kPer) {
      for (int64_t l = first, w = 0; l < k && w < kWordsAtOnce; l += kPer, ++w) {
        each(m, [&](int64_t i, int64_t c) WG_LANES {
          store(words[w] + i, kLanes, Word::across(x + l * column_stride + i, column_stride, k - l, c));
        });
      }
      float* to = strips + first / kPer * kTileRows;
      for (int64_t i = 0; i < m; i += kTileRows, to += kStripSize) {
#pragma GCC unroll 8
        for (int64_t w = 0; w < kWordsAtOnce; ++w)
          std::memcpy(to + w * kTileRows, words[w] + i, kCopied * sizeof(float));
      }
    }
  });
}

/// Where kTileRows rows of a are: word l of row i is 4 * DepthStep * l bytes into row i.
struct Strip {
  const std::byte* data;
  int64_t row_bytes;
};

/// c [kTileRows, kPanelWidth] (+)= strip @ panel.
template <class Word, int64_t DepthStep>
HWY_NOINLINE void multiply_tile(float* c, int64_t c_stride, bool accumulate, Strip strip, const float* panel,
                                int64_t words) {
  const int64_t row_bytes = DepthStep == 1 ? strip.row_bytes : int64_t{sizeof(float)};
  Floats sums[kTileRows][kTileVectors];
#pragma GCC unroll 8
  for (int64_t i = 0; i < kTileRows; ++i) {
    hwy::Prefetch(c + i * c_stride);
    hwy::Prefetch(c + i * c_stride + kPanelWidth - 1);
#pragma GCC unroll 8
    for (int64_t j = 0; j < kTileVectors; ++j) sums[i][j] = all(0);
  }
#pragma GCC unroll 4
  for (int64_t l = 0; l < words; ++l, strip.data += DepthStep * sizeof(float), panel += kPanelWidth) {
    Floats b[kTileVectors];
#pragma GCC unroll 8
    for (int64_t j = 0; j < kTileVectors; ++j) b[j] = hn::Load(kFloats, panel + j * kLanes);
#pragma GCC unroll 8
    for (int64_t i = 0; i < kTileRows; ++i) {
      float word = 0;
      std::memcpy(&word, strip.data + i * row_bytes, sizeof word);
      const Floats a = all(word);
#pragma GCC unroll 8
      for (int64_t j = 0; j < kTileVectors; ++j) sums[i][j] = Word::multiply_add(a, b[j], sums[i][j]);
    }
  }
#pragma GCC unroll 8
  for (int64_t i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 8
    for (int64_t j = 0; j < kTileVectors; ++j) {
      float* to = c + i * c_stride + j * kLanes;
      store(to, kLanes, accumulate ? sums[i][j] + load(to, kLanes) : sums[i][j]);
    }
  }
}

void deliver(const Destination& out, const float* sums, int64_t stride, int64_t m, int64_t n) {
  visit_float(out.dtype, [&](auto element) WG_LANES {
    for (int64_t row = 0; row < m; ++row) {
      auto* y = reinterpret_cast<decltype(element)*>(out.data) + row * out.stride;
      each(n, [y, x = sums + row * stride, bias = out.bias, add = out.accumulate](int64_t i, int64_t c)
                  WG_LANES {
                    Floats value = load(x + i, c);
                    if (bias != nullptr) value = value + load(bias + i, c);
                    store(y + i, c, add ? value + load(y + i, c) : value);
                  });
    }
  });
}

/// The product of at most kTileRows rows, which `strip` holds, with every panel.
template <class Word>
void multiply_strip(const Product& p, Strip strip, const float* panels, int64_t packed_words,
                    Prefetcher& next, Prefetcher& next_b) {
  const auto tile = p.a.column_stride == 1 ? multiply_tile<Word, 1> : multiply_tile<Word, kTileRows>;
  const int64_t words = (p.k + Word::kPerWord - 1) / Word::kPerWord;
  const bool delivers = p.out.data != nullptr;
  Prefetcher destination({p.out.data, p.out.dtype, p.out.stride, 1}, delivers ? p.m : 0, p.n,
                         std::max<int64_t>(p.n / kPanelWidth, 1));
  for (int64_t j = 0; j < p.n; j += kPanelWidth) {
    next.step();
    next_b.step();
    destination.step();
    const int64_t columns = std::min(kPanelWidth, p.n - j);
    if (p.m == kTileRows && columns == kPanelWidth) {
      tile(p.c + j, p.c_stride, p.accumulate, strip, panels + j * packed_words, words);
      continue;
    }
    float edge[kTileRows][kPanelWidth];
    tile(edge[0], kPanelWidth, false, strip, panels + j * packed_words, words);
    for (int64_t i = 0; i < p.m; ++i) {
      float* to = p.c + i * p.c_stride + j;
      each(columns, [&](int64_t r, int64_t c) WG_LANES {
        store(to + r, c,
              p.accumulate ? load(edge[i] + r, kLanes) + load(to + r, c) : load(edge[i] + r, kLanes));
      });
    }
  }
  if (delivers) deliver(p.out, p.c, p.c_stride, p.m, p.n);
}

template <class Word>
void multiply_packed(const Product& p, const float* panels, int64_t packed_k, const Upcoming& upcoming) {
  constexpr int64_t kPer = Word::kPerWord, kDepth = kPanelDepth * kPer;
  alignas(64) float strips[kBandRows / kTileRows * kStripSize];
  const int64_t band = p.a.column_stride == 1 ? kTileRows : kBandRows;
  // Sums that are delivered as soon as they are made can all use the same rows of c, which stay in the cache.
  const bool transient = p.out.data != nullptr && p.out.data != reinterpret_cast<std::byte*>(p.c) &&
                         !p.accumulate && p.k <= kDepth;
  Prefetcher next_b(upcoming.x, upcoming.rows, upcoming.columns,
                    std::max<int64_t>((p.m / kTileRows) * (p.n / kPanelWidth), 1));
  Product part = p;
  for (int64_t l = 0; l < p.k; l += kDepth) {
    part.k = std::min(kDepth, p.k - l);
    part.accumulate = p.accumulate || l > 0;
    for (int64_t first = 0; first < p.m; first += band) {
      const int64_t rows = std::min(band, p.m - first), following = std::min(band, p.m - first - rows);
      const Matrix a = p.a.from(first, l);
      // Whole rows of whole words need no packing.
      const bool in_place =
          a.column_stride == 1 && a.dtype == Word::kAsStored && rows == kTileRows && part.k % kPer == 0;
      if (!in_place) pack_band<Word>(strips, a, rows, part.k);
      Prefetcher next(p.a.from(following > 0 ? first + rows : 0, l), following, following > 0 ? part.k : 0,
                      std::max<int64_t>((rows / kTileRows) * (p.n / kPanelWidth), 1));
      for (int64_t i = 0; i < rows; i += kTileRows) {
        part.m = std::min(kTileRows, rows - i);
        part.c = transient ? p.c : p.c + (first + i) * p.c_stride;
        part.out = l + part.k == p.k ? p.out.from(first + i, 0) : Destination();
        const Strip strip =
            in_place ? Strip{a.data, a.row_stride * size_of(a.dtype)}
                     : Strip{reinterpret_cast<const std::byte*>(strips + i / kTileRows * kStripSize),
                             kStripRowStride * int64_t{sizeof(float)}};
        multiply_strip<Word>(part, strip, panels + l / kPer * kPanelWidth, (packed_k + kPer - 1) / kPer, next,
                             next_b);
      }
    }
  }
}

template <class Word>
constexpr PackedLoops kPackedLoops = {Word::kPerWord, pack<Word>, multiply_packed<Word>};

const PackedLoops& packed_loops([[maybe_unused]] DType a, [[maybe_unused]] DType b) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  // AMD's cores do twice the work this way. It is not known to pay on Intel's.
  static const bool pairs_pay = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
  if (pairs_pay && a == DType::bf16 && b == DType::bf16) return kPackedLoops<Paired>;
#endif
  return kPackedLoops<Widened>;
}

}  // namespace
}  // namespace wg::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
