#include <algorithm>
#include <mutex>

#include <widegrad/core/lender.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/lazy.h>

namespace wg::kernels {
namespace {

using wg::detail::Loan;

/// A source is asked for this many at most, since it may make copies on the way.
constexpr int64_t kSourceElements = int64_t{1} << 22;

/// Where a view lies in its lazy tensor, in elements.
struct LazyView {
  explicit LazyView(const Tensor& view)
      : shape(view.shape()), strides(view.strides()), first(Loan::of(view).offset / size_of(view.dtype())) {}
  Tensor in(const Tensor& whole) const { return whole.as_strided(shape, strides, first); }

  Shape shape;
  Strides strides;
  int64_t first;
};

class LazyValues final : public wg::detail::Lender {
 public:
  /// Either a source for a contiguous view, of which any range can be made alone, or an edit.
  struct Write {
    LazyView view;
    Source source;
    std::function<void(const Tensor&)> edit;
  };

  LazyValues(int64_t count, DType dtype, Device device) : count_(count), dtype_(dtype), device_(device) {}

  std::byte* data() override {
    const std::lock_guard lock(mutex_);  // A CPU kernel may ask from each of its threads.
    if (!memory_.defined()) {
      memory_ = writes.empty() ? Tensor::empty({count_}, dtype_, device_) : range(0, count_).to(device_);
      writes.clear();
    }
    return const_cast<std::byte*>(memory_.bytes());
  }

  /// Null unless is_lazy(x).
  static LazyValues* of(const Tensor& x) {
    auto* const values = dynamic_cast<LazyValues*>(Loan::of(x).lender);
    return values != nullptr && !values->memory_.defined() ? values : nullptr;
  }

  /// Elements [begin, end), on the CPU.
  Tensor range(int64_t begin, int64_t end) const {
    const bool edited = std::ranges::any_of(writes, [](const Write& write) { return !write.source; });
    if (edited && end - begin < count_) return range(0, count_).slice(0, begin, end);
    Tensor out = Tensor::empty({end - begin}, dtype_);
    for (const auto& [view, source, edit] : writes) {
      const int64_t low = std::max(begin, view.first), high = std::min(end, view.first + view.shape.numel());
      if (!source) edit(view.in(out));
      for (int64_t at = low; source && at < high; at += kSourceElements)
        source(out.slice(0, at - begin, std::min(at + kSourceElements, high) - begin), at - view.first);
    }
    return out;
  }
  Tensor whole() const { return range(0, count_); }

  std::vector<Write> writes;

 private:
  int64_t count_;
  DType dtype_;
  Device device_;
  std::mutex mutex_;
  Tensor memory_;
};

}  // namespace

Tensor lazy(const Shape& shape, DType dtype, Device device, Source source) {
  Tensor result =
      Loan::tensor(std::make_shared<LazyValues>(shape.numel(), dtype, device), shape, dtype, device);
  if (source) assign(result, std::move(source));
  return result;
}

bool is_lazy(const Tensor& x) { return LazyValues::of(x) != nullptr; }
bool is_unset(const Tensor& x) { return is_lazy(x) && LazyValues::of(x)->writes.empty(); }

void assign(const Tensor& out, Source source) {
  if (!out.is_contiguous()) {
    return modify(out, [source = std::move(source)](const Tensor& view) {
      const Tensor dense = Tensor::empty_like(view);
      source(dense.view({dense.numel()}), 0);
      copy_into(view, dense);
    });
  }
  if (LazyValues* const values = LazyValues::of(out))
    return values->writes.push_back({LazyView(out), std::move(source)});
  source(out.view({out.numel()}), 0);
}

void modify(const Tensor& out, std::function<void(const Tensor&)> edit) {
  if (LazyValues* const values = LazyValues::of(out))
    return values->writes.push_back({LazyView(out), {}, std::move(edit)});
  edit(out);
}

Tensor values_of(const Tensor& x) {
  const LazyValues* const values = LazyValues::of(x);
  if (values == nullptr) return contiguous(x);
  const LazyView view(x);
  if (!x.is_contiguous()) return clone(view.in(values->whole()));
  return values->range(view.first, view.first + x.numel()).view(x.shape());
}

}  // namespace wg::kernels
