// Tensor's allocation and views. tensor_transfer.cpp moves its elements.
#include <widegrad/core/storage.h>
#include <widegrad/core/tensor.h>

namespace wg {
namespace {

/// `wanted` with its -1, if it has one, replaced so that it holds as many elements as `from`.
Shape infer_size(const Shape& from, Shape wanted) {
  for (int dim = 0; dim < wanted.rank(); ++dim) {
    if (wanted[dim] != -1) continue;
    const int64_t rest = wanted.with(dim, 1).numel();
    WG_REQUIRE(rest > 0 && from.numel() % rest == 0, "reshape: {} does not fit shape {}", from, wanted);
    wanted[dim] = from.numel() / rest;
  }
  WG_REQUIRE(wanted.numel() == from.numel(), "reshape: {} has {} elements, but {} has {}", from, from.numel(),
             wanted, wanted.numel());
  return wanted;
}

}  // namespace

using detail::Block;
using detail::Storage;

Tensor::Tensor(std::shared_ptr<Storage> storage, const Shape& shape, DType dtype, Device device)
    : storage_(std::move(storage)),
      shape_(shape),
      strides_(contiguous_strides(shape)),
      dtype_(dtype),
      device_(device) {}

Tensor Tensor::empty(const Shape& shape, DType dtype, Device device) {
  return {std::make_shared<Storage>(shape.numel() * size_of(dtype), device), shape, dtype, device};
}

Tensor Tensor::pinned(const Shape& shape, DType dtype, Device device) {
  auto storage = std::make_shared<Storage>(shape.numel() * size_of(dtype), device, Block::Kind::pinned);
  return {std::move(storage), shape, dtype, Device::cpu()};
}

int64_t Tensor::extent() const {
  int64_t elements = 1;
  for (int dim = 0; dim < rank(); ++dim) elements += (shape_[dim] - 1) * strides_[dim];
  return numel() == 0 ? 0 : elements;
}

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (int dim = rank() - 1; dim >= 0; --dim) {
    if (shape_[dim] != 1 && strides_[dim] != expected) return numel() == 0;
    expected *= shape_[dim];
  }
  return true;
}

Tensor Tensor::view(const Shape& shape) const {
  Tensor result = *this;
  result.shape_ = infer_size(shape_, shape);
  result.strides_ = contiguous_strides(result.shape_);
  if (is_contiguous()) return result;
  const int last = rank() - 1;
  WG_REQUIRE(result.rank() >= rank() && std::equal(shape_.begin(), shape_.end() - 1, result.shape_.begin()),
             "view: shape {} with strides {} cannot be seen as {}; kernels::reshape copies when it has to",
             shape_, strides_, shape);
  for (int dim = 0; dim < result.rank(); ++dim) {
    result.strides_[dim] = dim < last ? strides_[dim] : result.strides_[dim] * strides_[last];
  }
  return result;
}

Tensor Tensor::transpose(int dim0, int dim1) const {
  Tensor result = *this;
  std::swap(result.shape_[dim0], result.shape_[dim1]);
  std::swap(result.strides_[dim0], result.strides_[dim1]);
  return result;
}

Tensor Tensor::slice(int dim, int64_t begin, int64_t end) const {
  WG_REQUIRE(0 <= begin && begin <= end && end <= size(dim),
             "slice: [{}, {}) is not a range in dimension {} of shape {}", begin, end, dim, shape_);
  Tensor result = *this;
  result.shape_[dim] = end - begin;
  if (result.numel() > 0) result.offset_ += begin * strides_[dim];
  return result;
}

Tensor Tensor::select(int dim, int64_t index) const {
  WG_REQUIRE(0 <= index && index < size(dim), "select: {} is outside dimension {} of shape {}", index, dim,
             shape_);
  Tensor result = slice(dim, index, index + 1);
  result.shape_ = shape_.without(dim);
  result.strides_ = strides_.without(dim);
  return result;
}

Tensor Tensor::unsqueeze(int dim) const {
  Tensor result = *this;
  result.shape_ = shape_.inserted(dim, 1);
  const int place = result.shape_.wrap(dim);
  result.strides_ = strides_.inserted(place, place < rank() ? shape_[place] * strides_[place] : 1);
  return result;
}

Tensor Tensor::expand(const Shape& shape) const {
  WG_REQUIRE(broadcasts_to(shape_, shape), "expand: shape {} does not broadcast to {}", shape_, shape);
  Tensor result = *this;
  result.shape_ = shape;
  result.strides_ = contiguous_strides(shape);
  for (int dim = -shape.rank(); dim < 0; ++dim) {
    result.strides_[dim] = dim >= -rank() && shape_[dim] == shape[dim] ? strides_[dim] : 0;
  }
  return result;
}

Tensor Tensor::as_strided(const Shape& shape, const Strides& strides, int64_t offset) const {
  WG_REQUIRE(defined(), "as_strided: the tensor is undefined");
  Tensor result = *this;
  result.shape_ = shape;
  result.strides_ = strides;
  bool fits = shape.rank() == strides.rank();
  if (fits && shape.numel() == 0) return result;
  fits = fits && !__builtin_add_overflow(offset_, offset, &result.offset_) && result.offset_ >= 0;
  int64_t last = result.offset_;
  for (int dim = 0; fits && dim < shape.rank(); ++dim) {
    int64_t reach = 0;
    fits = strides[dim] >= 0 && !__builtin_mul_overflow(shape[dim] - 1, strides[dim], &reach) &&
           !__builtin_add_overflow(last, reach, &last);
  }
  WG_REQUIRE(fits && last < storage_->bytes() / size_of(dtype_),
             "as_strided: shape {} with strides {} at offset {} leaves the storage of {}", shape, strides,
             offset, describe(*this));
  return result;
}

Tensor Tensor::carve(int64_t offset, const Shape& shape) const {
  WG_REQUIRE(defined() && is_contiguous() && offset >= 0 && offset <= numel() - shape.numel(),
             "carve: {} at offset {} is not a contiguous part of {}", shape, offset, describe(*this));
  const int64_t width = size_of(dtype_);
  return {std::make_shared<Storage>(storage_, (offset_ + offset) * width, shape.numel() * width), shape,
          dtype_, device_};
}

const std::byte* Tensor::bytes() const {
  WG_REQUIRE(defined(), "the tensor is undefined");
  return storage_->data() + offset_ * size_of(dtype_);
}

std::byte* Tensor::mutable_bytes() const {
  auto* data = const_cast<std::byte*>(bytes());
  storage_->count_write();
  return data;
}

void Tensor::require_dtype(DType dtype) const {
  WG_REQUIRE(dtype == dtype_, "cannot read {} as {}; cast it, or use to_vector()", describe(*this), dtype);
}

Tensor Tensor::labels() const {
  if (!defined() || !storage_->labels) return {};
  Tensor view = *this;
  view.storage_ = storage_->labels;
  return view;
}

void Tensor::set_labels(const Tensor& ids) const {
  const auto is_whole = [](const Tensor& x) {
    return x.defined() && x.is_contiguous() && x.nbytes() == x.storage_->bytes();
  };
  if (is_whole(*this) && is_whole(ids) && ids.shape_ == shape_ && ids.dtype_ == dtype_ &&
      ids.device_ == device_ && ids.storage_ != storage_ && !ids.storage_->labels &&
      storage_->labels != ids.storage_) {
    storage_->labels = ids.storage_;
  }
}

uint64_t Tensor::version() const { return storage_ ? storage_->version() : 0; }
bool Tensor::is_sole_owner() const { return storage_.use_count() == 1 && !storage_->is_part(); }

void Tensor::record_stream(const Stream& stream) const {
  if (storage_) storage_->record_stream(stream);
}

Tensor detail::Loan::tensor(std::shared_ptr<Lender> lender, const Shape& shape, DType dtype, Device device) {
  return {std::make_shared<Storage>(std::move(lender), shape.numel() * size_of(dtype)), shape, dtype, device};
}

detail::Loan detail::Loan::of(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.storage_->lender()) return {};
  return {tensor.storage_->lender().get(),
          tensor.storage_->offset() + tensor.offset_ * size_of(tensor.dtype_)};
}

std::shared_ptr<detail::Lender> detail::Loan::lender_of(const WriteWatch& watch) {
  const auto storage = watch.storage_.lock();
  return storage ? storage->lender() : nullptr;
}

void detail::Loan::count_write(const Tensor& tensor) { tensor.storage_->count_write(); }

WriteWatch::WriteWatch(const Tensor& tensor) : storage_(tensor.storage_), version_(tensor.version()) {}

bool WriteWatch::written() const {
  const auto storage = storage_.lock();
  return storage && storage->version() != version_;
}

}  // namespace wg
