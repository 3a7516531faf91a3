// The GPU's one way to handle dtypes and sinks: a thread widens eight neighbouring elements to fp32,
// computes, and stores them back. Eight that start on a 16-byte boundary move in 16-byte accesses, others one
// by one.
//
// The dtype is a kernel argument, so a kernel is compiled once for all combinations and its branches are
// uniform. A thread stalls at the first use of a load, which is widen(): to have several loads in flight,
// fetch() them all first.
#pragma once

#include <widegrad/kernels/cuda/launch.cuh>
#include <widegrad/kernels/sink.h>

namespace wg::kernels::cuda {

inline constexpr int kPack = 8;

struct Pack {
  float value[kPack];

  __device__ float& operator[](int i) { return value[i]; }
  __device__ float operator[](int i) const { return value[i]; }
};

/// The pack of f(0) to f(7).
template <class F>
__device__ __forceinline__ Pack make_pack(F f) {
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack[i] = f(i);
  return pack;
}

__device__ __forceinline__ float total_of(const Pack& p) {
  return ((p[0] + p[1]) + (p[2] + p[3])) + ((p[4] + p[5]) + (p[6] + p[7]));
}

/// A pack as memory holds it. The 16-bit dtypes fill the first half.
struct RawPack {
  uint32_t word[kPack];
};

/// One thread per pack of `elements`, which starts at pack_offset().
inline Grid pack_grid(Device device, int64_t elements) {
  return linear_grid(device, ceil_div(elements, kPack));
}
__device__ inline int64_t pack_offset() { return thread_index() * kPack; }

/// The memory of an operand of the next launch, which reads `touched` of its elements in all.
inline const std::byte* input_bytes(const Tensor& x, int64_t touched) {
  note_operand(x.bytes(), x.extent() * size_of(x.dtype()), touched * size_of(x.dtype()));
  return x.bytes();
}
inline std::byte* output_bytes(const Tensor& x, int64_t touched) {
  std::byte* data = x.mutable_bytes();
  note_operand(data, x.extent() * size_of(x.dtype()), touched * size_of(x.dtype()));
  return data;
}

/// An operand that has one fixed dtype and is read once. Null for an undefined tensor.
template <class T>
const T* input(const Tensor& x) {
  if (!x.defined()) return nullptr;
  input_bytes(x, x.numel());
  return x.data<T>();
}

/// The same for one that is written once.
template <class T>
T* output(const Tensor& x) {
  if (!x.defined()) return nullptr;
  output_bytes(x, x.numel());
  return x.mutable_data<T>();
}

/// True when each of the tensors that is defined is bf16 and starts on a 16-byte boundary, and rows that are
/// `pitch` elements apart do too. See Reader::specialized().
inline bool all_bf16_packs(int64_t pitch, std::initializer_list<Tensor> tensors) {
  return pitch % kPack == 0 && std::all_of(tensors.begin(), tensors.end(), [](const Tensor& x) {
           return !x.defined() ||
                  (x.dtype() == DType::bf16 && reinterpret_cast<uintptr_t>(x.bytes()) % sizeof(uint4) == 0);
         });
}

/// Reads a float tensor's memory as fp32. Offsets count elements from the tensor's first. `count` is how many
/// elements exist from the offset on: any number will do, and those past it read as 0.
class Reader {
 public:
  Reader() = default;
  /// An undefined tensor gives an empty reader, in which every pack is 0.
  explicit Reader(const Tensor& x) : Reader(x, x.defined() ? x.numel() : 0) {}
  /// For a kernel that reads `touched` elements in all, rather than each one once.
  Reader(const Tensor& x, int64_t touched) {
    if (!x.defined()) return;
    data_ = input_bytes(x, touched);
    dtype_ = require_float("a kernel's Reader", x.dtype());
  }
  /// Reads int16 elements, which can be fetched but not widened.
  static Reader of_int16(const Tensor& x) {
    Reader reader;
    reader.data_ = reinterpret_cast<const std::byte*>(input<int16_t>(x));
    reader.dtype_ = DType::int16;
    return reader;
  }
  WG_HOST_DEVICE explicit operator bool() const { return data_ != nullptr; }

  /// With kBf16Packs, a copy that the compiler knows to be bf16 and accessed in whole, aligned packs. The
  /// other paths fold away, with half of a RawPack's registers. The hottest kernels are compiled both ways.
  template <bool kBf16Packs>
  __device__ __forceinline__ Reader specialized() const {
    Reader copy = *this;
    if (kBf16Packs) copy.dtype_ = DType::bf16;
    copy.always_whole_ = kBf16Packs;
    return copy;
  }

  __device__ __forceinline__ RawPack fetch(int64_t offset, int64_t count) const {
    RawPack raw = {};
    if (data_ == nullptr || count <= 0) return raw;
    const std::byte* from = address(offset);
    const int n = count < kPack ? static_cast<int>(count) : kPack;
    if (is_whole(from, n)) {
      const uint4 low = reinterpret_cast<const uint4*>(from)[0];
      const uint4 high = is_wide() ? reinterpret_cast<const uint4*>(from)[1] : uint4{};
      raw = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else if (is_wide()) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (i < n) raw.word[i] = reinterpret_cast<const uint32_t*>(from)[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (i < n) raw.word[i / 2] |= uint32_t{reinterpret_cast<const uint16_t*>(from)[i]} << (i % 2 * 16);
      }
    }
    return raw;
  }

  __device__ __forceinline__ Pack widen(const RawPack& raw) const {
    if (dtype_ == DType::bf16) {
      return make_pack([&](int i) {
        return float_from_bits(i % 2 == 0 ? raw.word[i / 2] << 16 : raw.word[i / 2] & 0xffff0000U);
      });
    }
    if (is_wide()) return make_pack([&](int i) { return float_from_bits(raw.word[i]); });
    return make_pack([&](int i) {
      Float16 half;
      half.bits = static_cast<uint16_t>(raw.word[i / 2] >> (i % 2 * 16));
      return static_cast<float>(half);
    });
  }

  __device__ __forceinline__ Pack load(int64_t offset, int64_t count) const {
    return widen(fetch(offset, count));
  }

  /// Starts copying a whole, aligned pack of a 16-bit dtype to shared memory, past the registers. The thread
  /// may read it after wait_for_stashes().
  __device__ __forceinline__ void stash(uint4* to, int64_t offset) const {
#ifdef __CUDA_ARCH__
    const auto place = static_cast<uint32_t>(__cvta_generic_to_shared(to));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(place), "l"(address(offset)) : "memory");
#else
    *to = *reinterpret_cast<const uint4*>(address(offset));
#endif
  }

  /// One element, of a reader that is not empty.
  __device__ __forceinline__ float at(int64_t offset) const {
    if (is_wide()) return reinterpret_cast<const float*>(data_)[offset];
    if (dtype_ == DType::bf16) return static_cast<float>(reinterpret_cast<const BFloat16*>(data_)[offset]);
    return static_cast<float>(reinterpret_cast<const Float16*>(data_)[offset]);
  }

 private:
  friend class Writer;
  __device__ bool is_wide() const { return dtype_ == DType::fp32; }
  __device__ const std::byte* address(int64_t offset) const { return data_ + offset * (is_wide() ? 4 : 2); }
  __device__ bool is_whole(const std::byte* first, int n) const {
    return always_whole_ || (n == kPack && reinterpret_cast<uintptr_t>(first) % sizeof(uint4) == 0);
  }

  const std::byte* data_ = nullptr;
  DType dtype_ = DType::fp32;
  bool always_whole_ = false;
};

__device__ inline void wait_for_stashes() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.wait_all;" : : : "memory");
#endif
}

/// The arguments of a fetch.
struct Place {
  int64_t offset, count;
};

/// Adds up the packs at place(0) to place(n - 1), in that order and with several loads in flight.
template <class F>
__device__ __forceinline__ Pack sum_packs(const Reader& x, int64_t n, F place) {
  constexpr int kInFlight = 4;
  Pack sums = {};
#pragma unroll 1
  for (int64_t first = 0; first < n; first += kInFlight) {
    RawPack raw[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const Place at = first + j < n ? place(first + j) : Place{};
      raw[j] = x.fetch(at.offset, at.count);
    }
#pragma unroll
    for (const RawPack& next : raw) {
      const Pack values = x.widen(next);
      sums = make_pack([&](int i) { return sums[i] + values[i]; });
    }
  }
  return sums;
}

/// One instruction rounds both, at several times the rate of two single conversions.
template <class Half>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  uint32_t pair;
  if constexpr (std::is_same_v<Half, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return uint32_t{Half(high).bits} << 16 | Half(low).bits;
#endif
}

/// Writes fp32 values to a sink's memory: adds if the sink says so, and rounds once. Offsets and counts are
/// as for Reader. An empty sink gives an empty writer, which stores nothing.
class Writer {
 public:
  Writer() = default;
  explicit Writer(const Sink& out) : Writer(out, out ? out.tensor.numel() : 0) {}
  Writer(const Sink& out, int64_t touched) : accumulate_(out.accumulate) {
    if (!out) return;
    memory_.data_ = output_bytes(out.tensor, accumulate_ ? 2 * touched : touched);
    memory_.dtype_ = require_float("a kernel's Writer", out.tensor.dtype());
  }
  WG_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(memory_); }

  template <bool kBf16Packs>
  __device__ __forceinline__ Writer specialized() const {
    Writer copy = *this;
    copy.memory_ = memory_.specialized<kBf16Packs>();
    return copy;
  }

  /// What store() adds to, so that a kernel can fetch it along with its inputs.
  __device__ __forceinline__ RawPack fetch(int64_t offset, int64_t count) const {
    return accumulate_ ? memory_.fetch(offset, count) : RawPack{};
  }

  __device__ __forceinline__ void store(int64_t offset, int64_t count, Pack pack, const RawPack& old) const {
    store_rounded(offset, count, pack, old);
  }
  __device__ __forceinline__ void store(int64_t offset, int64_t count, const Pack& pack) const {
    store(offset, count, pack, fetch(offset, count));
  }

  /// store() for a kernel that never adds, and is smaller for knowing it.
  __device__ __forceinline__ void overwrite(int64_t offset, int64_t count, const Pack& pack) const {
    write(offset, count, narrow(pack));
  }

  /// Overwrites, and returns the values as memory now holds them.
  __device__ __forceinline__ Pack store_rounded(int64_t offset, int64_t count, const Pack& pack) const {
    const RawPack raw = narrow(pack);
    write(offset, count, raw);
    return memory_.widen(raw);
  }

  /// store(), which returns the same.
  __device__ __forceinline__ Pack store_rounded(int64_t offset, int64_t count, Pack pack,
                                                const RawPack& old) const {
    if (accumulate_) {
      const Pack before = memory_.widen(old);
      pack = make_pack([&](int i) { return pack[i] + before[i]; });
    }
    return store_rounded(offset, count, pack);
  }

  /// One element, of a writer that is not empty.
  __device__ __forceinline__ void put(int64_t offset, float value) const {
    if (accumulate_) value += memory_.at(offset);
    std::byte* to = address(offset);
    if (memory_.is_wide()) {
      *reinterpret_cast<float*>(to) = value;
    } else {
      *reinterpret_cast<uint16_t*>(to) =
          memory_.dtype_ == DType::bf16 ? BFloat16(value).bits : Float16(value).bits;
    }
  }

 private:
  __device__ std::byte* address(int64_t offset) const {
    return const_cast<std::byte*>(memory_.address(offset));
  }

  __device__ __forceinline__ RawPack narrow(const Pack& pack) const {
    RawPack raw;
#pragma unroll
    for (int i = 0; i < kPack; ++i) raw.word[i] = float_to_bits(pack[i]);
    if (memory_.dtype_ == DType::bf16) {
#pragma unroll
      for (int i = 0; i < kPack / 2; ++i) raw.word[i] = round_pair<BFloat16>(pack[2 * i], pack[2 * i + 1]);
    } else if (memory_.dtype_ == DType::fp16) {
#pragma unroll
      for (int i = 0; i < kPack / 2; ++i) raw.word[i] = round_pair<Float16>(pack[2 * i], pack[2 * i + 1]);
    }
    return raw;
  }

  __device__ __forceinline__ void write(int64_t offset, int64_t count, const RawPack& raw) const {
    if (!memory_ || count <= 0) return;
    std::byte* to = address(offset);
    const int n = count < kPack ? static_cast<int>(count) : kPack;
    const uint32_t* word = raw.word;
    if (memory_.is_whole(to, n)) {
      reinterpret_cast<uint4*>(to)[0] = {word[0], word[1], word[2], word[3]};
      if (memory_.is_wide()) reinterpret_cast<uint4*>(to)[1] = {word[4], word[5], word[6], word[7]};
    } else if (memory_.is_wide()) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (i < n) reinterpret_cast<uint32_t*>(to)[i] = word[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (i < n) reinterpret_cast<uint16_t*>(to)[i] = static_cast<uint16_t>(word[i / 2] >> (i % 2 * 16));
      }
    }
  }

  Reader memory_;
  bool accumulate_ = false;
};

}  // namespace wg::kernels::cuda
