#include <cstring>

#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/cpu/rows.h>

namespace wg::kernels::cpu {
namespace {

/// One dimension of a copy: its size, and its stride on each side.
struct CopyAxis {
  int64_t size, to, from;
};

/// Innermost first, with neighbours merged where both sides allow it.
std::vector<CopyAxis> merged_axes(const Tensor& to, const Tensor& from) {
  std::vector<CopyAxis> axes;
  for (int dim = to.rank() - 1; dim >= 0; --dim) {
    const CopyAxis axis = {to.size(dim), to.stride(dim), from.stride(dim)};
    if (axis.size == 1) continue;
    if (!axes.empty() && axis.to == axes.back().to * axes.back().size &&
        axis.from == axes.back().from * axes.back().size) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
  if (axes.empty()) axes.push_back({1, 1, 1});
  return axes;
}

/// Calls body(to, from, run) with the offsets of each run of at most kRunLength elements.
void for_each_run(const std::vector<CopyAxis>& axes,
                  const std::function<void(int64_t, int64_t, CopyAxis)>& body) {
  const CopyAxis inner = axes[0];
  int64_t lines = 1;
  for (size_t i = 1; i < axes.size(); ++i) lines *= axes[i].size;
  // Consecutive runs lie side by side when the source is transposed, so they share its cache lines.
  const bool transposed = inner.from > 1;
  const int64_t length = std::min(inner.size, transposed ? 256 : kRunLength),
                runs = ceil_div(inner.size, length);
  parallel_for(lines * runs, grain_for(length), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = (transposed ? task / lines : task % runs) * length;
      int64_t line = transposed ? task % lines : task / runs, to = first * inner.to,
              from = first * inner.from;
      for (size_t i = 1; i < axes.size(); line /= axes[i++].size) {
        to += line % axes[i].size * axes[i].to;
        from += line % axes[i].size * axes[i].from;
      }
      body(to, from, {std::min(length, inner.size - first), inner.to, inner.from});
    }
  });
}

template <class To, class From>
void copy_strided(To* to, const From* from, CopyAxis run, bool accumulate) {
  if constexpr (is_float(dtype_of<To>()) && is_float(dtype_of<From>())) {
    if (accumulate) {
      for (int64_t i = 0; i < run.size; ++i) {
        to[i * run.to] = convert<To>(convert<float>(to[i * run.to]) + convert<float>(from[i * run.from]));
      }
      return;
    }
  }
  for (int64_t i = 0; i < run.size; ++i) {
    if constexpr (std::is_same_v<To, From>) {
      to[i * run.to] = from[i * run.from];
    } else {
      to[i * run.to] = convert<To>(from[i * run.from]);
    }
  }
}

}  // namespace

void copy(const Sink& out, const Tensor& x) {
  const DType to_dtype = out.tensor.dtype(), from_dtype = x.dtype();
  std::byte* const target = out.tensor.mutable_bytes();
  const std::byte* const source = x.bytes();
  const bool floats = is_float(to_dtype) && is_float(from_dtype);
  const Reader reader(floats ? x : Tensor());
  const Writer writer(floats ? out : Sink());
  for_each_run(merged_axes(out.tensor, x), [&](int64_t to, int64_t from, CopyAxis run) {
    const bool dense = run.to == 1 && run.from == 1;
    if (dense && to_dtype == from_dtype && !out.accumulate) {
      const int64_t size = size_of(to_dtype);
      std::memmove(target + to * size, source + from * size, run.size * size);
    } else if (dense && floats) {
      alignas(64) float scratch[kRunLength];
      writer.store(to, run.size, reader.view(from, run.size, scratch));
    } else {
      visit_dtype(to_dtype, [&]<class To>(To) {
        visit_dtype(from_dtype, [&]<class From>(From) {
          copy_strided(reinterpret_cast<To*>(target) + to, reinterpret_cast<const From*>(source) + from, run,
                       out.accumulate);
        });
      });
    }
  });
}

void fill(const Tensor& out, double value) {
  visit_dtype(out.dtype(), [&]<class T>(T) {
    T* const data = out.mutable_data<T>();
    for_each_run(merged_axes(out, out),
                 [data, element = convert<T>(value)](int64_t to, int64_t, CopyAxis run) {
                   for (int64_t i = 0; i < run.size; ++i) data[to + i * run.to] = element;
                 });
  });
}

}  // namespace wg::kernels::cpu
