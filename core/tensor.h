// Tensor: a cheap handle to a strided view of memory on a device. It does no arithmetic; kernels/ does.
#pragma once

#include <cstddef>
#include <iosfwd>
#include <memory>
#include <span>
#include <vector>

#include <widegrad/core/device.h>
#include <widegrad/core/dtype.h>
#include <widegrad/core/scope.h>
#include <widegrad/core/shape.h>

namespace wg {

class Stream;
namespace detail {
class Storage;
struct Loan;
}  // namespace detail

/// Copies of a Tensor share memory, as do its views. `const` protects the handle, not the elements.
class Tensor {
 public:
  /// An undefined tensor, which stands for "none".
  Tensor() = default;

  static Tensor empty(const Shape& shape, DType dtype = DType::fp32, Device device = {});
  static Tensor zeros(const Shape& shape, DType dtype = DType::fp32, Device device = {});
  static Tensor full(const Shape& shape, double value, DType dtype = DType::fp32, Device device = {});
  static Tensor empty_like(const Tensor& other) { return empty(other.shape_, other.dtype_, other.device_); }
  /// A CPU tensor that `device` can copy from and to asynchronously. Plain memory when `device` is the CPU.
  static Tensor pinned(const Shape& shape, DType dtype, Device device);

  /// Copies `values` in row-major order, converting them to `dtype`.
  template <class T = float>
  static Tensor from_vector(const std::vector<T>& values, const Shape& shape, DType dtype = dtype_of<T>(),
                            Device device = {}) {
    return from_bytes(std::as_bytes(std::span(values)), dtype_of<T>(), shape, dtype, device);
  }
  template <class T = float>
  static Tensor from_vector(const std::vector<T>& values) {
    return from_vector(values, {static_cast<int64_t>(values.size())});
  }
  /// The same for elements of dtype `source` at any alignment, such as those of a mapped file.
  static Tensor from_bytes(std::span<const std::byte> bytes, DType source, const Shape& shape, DType dtype,
                           Device device = {});

  bool defined() const { return storage_ != nullptr; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  // A temporary gives copies, which may outlive it.
  const Shape& shape() const& { return shape_; }
  Shape shape() const&& { return shape_; }
  const Strides& strides() const& { return strides_; }
  Strides strides() const&& { return strides_; }
  int rank() const { return shape_.rank(); }
  int64_t size(int dim) const { return shape_[dim]; }
  int64_t stride(int dim) const { return strides_[dim]; }
  int64_t numel() const { return shape_.numel(); }
  int64_t nbytes() const { return numel() * size_of(dtype_); }
  /// The elements from the first to the last in memory, gaps included.
  int64_t extent() const;
  bool is_contiguous() const;

  // Views. None of them copies.

  /// Needs a contiguous tensor, unless only the last dimension is split. One size may be -1.
  Tensor view(const Shape& shape) const;
  Tensor transpose(int dim0, int dim1) const;
  /// Swaps the last two dimensions.
  Tensor t() const { return transpose(-2, -1); }
  /// Indices [begin, end) of one dimension.
  Tensor slice(int dim, int64_t begin, int64_t end) const;
  /// One index of a dimension, which is dropped.
  Tensor select(int dim, int64_t index) const;
  Tensor unsqueeze(int dim) const;
  /// Broadcasts to `shape`.
  Tensor expand(const Shape& shape) const;
  /// Any layout inside the storage; `offset` counts elements from this tensor's first.
  Tensor as_strided(const Shape& shape, const Strides& strides, int64_t offset = 0) const;
  /// A contiguous part of a flat buffer that counts its writes apart from the buffer's other parts.
  Tensor carve(int64_t offset, const Shape& shape) const;

  // Memory. The pointers are device pointers on a GPU. Asking for a mutable one counts as a write.

  const std::byte* bytes() const;
  std::byte* mutable_bytes() const;
  template <class T>
  const T* data() const {
    require_dtype(dtype_of<T>());
    return reinterpret_cast<const T*>(bytes());
  }
  template <class T>
  T* mutable_data() const {
    require_dtype(dtype_of<T>());
    return reinterpret_cast<T*>(mutable_bytes());
  }

  /// Grows with every write to this tensor's storage, or to the buffer it was carved from.
  uint64_t version() const;
  /// True when no other tensor shares this one's memory.
  bool is_sole_owner() const;
  /// Call before using this tensor on a stream other than the one it was allocated on.
  void record_stream(const Stream& stream) const;

  /// Labels, such as each token's document, go wherever this tensor's memory goes: a view has the same view
  /// of them, and to() takes them along. Undefined if there are none.
  Tensor labels() const;
  /// Gives it `ids` as its labels, if both are the whole of their memory and have one shape, dtype and
  /// device.
  void set_labels(const Tensor& ids) const;

  // Transfers, on the current stream.

  /// This tensor if it is on `device` already, otherwise a contiguous copy there.
  Tensor to(Device device) const;
  /// Copies between contiguous tensors of one dtype and element count, on any two devices. The host waits
  /// until CPU memory on either side is safe to touch.
  void copy_from(const Tensor& source) const;
  /// The same with no wait. The CPU side is pinned, and is left alone until the stream has got that far.
  void copy_from_async(const Tensor& source) const;

  /// The elements in row-major order, converted to T. Waits for the device.
  template <class T = float>
  std::vector<T> to_vector() const {
    std::vector<T> values(numel());
    read(std::as_writable_bytes(std::span(values)), dtype_of<T>());
    return values;
  }
  /// The only element. Waits for the device.
  template <class T = float>
  T item() const {
    WG_REQUIRE(numel() == 1, "item: needs one element, got shape {}", shape_);
    return to_vector<T>()[0];
  }

 private:
  friend class WriteWatch;
  friend struct detail::Loan;
  Tensor(std::shared_ptr<detail::Storage> storage, const Shape& shape, DType dtype, Device device);
  void require_dtype(DType dtype) const;
  void read(std::span<std::byte> out, DType dtype) const;

  std::shared_ptr<detail::Storage> storage_;
  int64_t offset_ = 0;  // in elements
  Shape shape_;
  Strides strides_;
  DType dtype_ = DType::fp32;
  Device device_;
};

/// Tells whether a tensor has been written since a given moment, without keeping its memory alive.
class WriteWatch {
 public:
  explicit WriteWatch(const Tensor& tensor);
  bool written() const;

 private:
  friend struct detail::Loan;
  std::weak_ptr<const detail::Storage> storage_;
  uint64_t version_;
};

/// Such as "bf16[8, 256] on cuda:0", for messages.
std::string describe(const Tensor& tensor);

/// The values, with long dimensions abridged, and then the description.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace wg

template <>
struct fmt::formatter<wg::Tensor> : wg::detail::FormatAsString<wg::Tensor> {};
