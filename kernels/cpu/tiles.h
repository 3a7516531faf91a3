// The CPU's one way to handle dtypes and sinks: widen a run of elements to fp32, compute, and store it back.
// Also the parallel loop. These are plain functions, so a user's kernel needs no library.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <utility>

#include <widegrad/kernels/sink.h>

namespace wg::kernels::cpu {

/// Calls body(begin, end) on disjoint ranges that cover [0, count), on several threads when count > grain.
/// `body` must not throw.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

/// Reads a float tensor's memory as fp32. Offsets count elements from the tensor's first. Thread-safe.
class Reader {
 public:
  Reader() = default;
  explicit Reader(const Tensor& x)
      : data_(x.defined() ? x.bytes() : nullptr),
        dtype_(x.defined() ? require_float("a kernel's Reader", x.dtype()) : DType::fp32) {}
  explicit operator bool() const { return data_ != nullptr; }

  /// Elements [offset, offset + n): the tensor's own memory if it is fp32, otherwise `scratch`, filled.
  const float* view(int64_t offset, int64_t n, float* scratch) const;
  /// The same, always copied to `out`.
  void load(int64_t offset, int64_t n, float* out) const;

 private:
  const std::byte* data_ = nullptr;
  DType dtype_ = DType::fp32;
};

/// Writes fp32 values to a sink's memory: adds if the sink says so, and rounds once. Thread-safe.
class Writer {
 public:
  Writer() = default;
  explicit Writer(const Sink& out)
      : data_(out ? out.tensor.mutable_bytes() : nullptr),
        dtype_(out ? require_float("a kernel's Writer", out.tensor.dtype()) : DType::fp32),
        accumulate_(out.accumulate) {}
  explicit operator bool() const { return data_ != nullptr; }

  void store(int64_t offset, int64_t n, const float* values) const;

 private:
  std::byte* data_ = nullptr;
  DType dtype_ = DType::fp32;
  bool accumulate_ = false;
};

inline constexpr size_t kMaxMapInputs = 4;

/// Runs tile(result, inputs, n) over the operands of detail::prepare_map, in parallel, on fp32 runs.
void map_tiles(const Sink& out, std::span<const Tensor> inputs,
               const std::function<void(float*, const float* const*, int64_t)>& tile);

template <class F, size_t... I>
void map(const Sink& out, F f, std::span<const Tensor> inputs, std::index_sequence<I...> /*inputs*/) {
  map_tiles(out, inputs, [f](float* __restrict result, const float* const* in, int64_t n) {
    for (int64_t i = 0; i < n; ++i) result[i] = f(in[I][i]...);
  });
}

}  // namespace wg::kernels::cpu
