// Moving a tensor's elements between the host and a device.
#include <cstring>

#include <widegrad/core/runtime.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/core/tensor.h>

namespace wg {
namespace {

/// Converts `count` host elements, `stride` apart, into a dense run. Neither side need be aligned.
void convert_run(std::byte* out, DType to, const std::byte* in, DType from, int64_t count, int64_t stride) {
  if (count == 0) return;
  if (to == from && stride == 1) return void(std::memcpy(out, in, count * size_of(to)));
  visit_dtype(to, [=]<class To>(To) {
    visit_dtype(from, [=]<class From>(From) {
      for (int64_t i = 0; i < count; ++i) {
        From value;
        std::memcpy(&value, in + i * stride * sizeof(From), sizeof value);
        if constexpr (std::is_same_v<To, From>) {
          std::memcpy(out + i * sizeof(To), &value, sizeof value);
        } else {
          const To result = convert<To>(value);
          std::memcpy(out + i * sizeof(To), &result, sizeof result);
        }
      }
    });
  });
}

/// Writes a CPU tensor's elements in row-major order, and returns where they end.
std::byte* gather(std::byte* out, DType to, const Tensor& x) {
  if (x.rank() <= 1 || x.is_contiguous()) {
    convert_run(out, to, x.bytes(), x.dtype(), x.numel(), x.is_contiguous() ? 1 : x.stride(0));
    return out + x.numel() * size_of(to);
  }
  for (int64_t i = 0; i < x.size(0); ++i) out = gather(out, to, x.select(0, i));
  return out;
}

}  // namespace

Tensor Tensor::zeros(const Shape& shape, DType dtype, Device device) {
  Tensor result = empty(shape, dtype, device);
  if (result.numel() == 0 || shapes_only()) return result;
  if (device.is_cpu()) {
    std::memset(result.mutable_bytes(), 0, result.nbytes());
  } else {
    detail::gpu_runtime(device).zero(result.mutable_bytes(), result.nbytes(),
                                     Stream::current(device).native());
  }
  return result;
}

Tensor Tensor::full(const Shape& shape, double value, DType dtype, Device device) {
  const Tensor host = empty(shape, dtype);
  convert_run(host.mutable_bytes(), dtype, reinterpret_cast<const std::byte*>(&value), DType::fp64,
              host.numel(), 0);
  return host.to(device);
}

Tensor Tensor::from_bytes(std::span<const std::byte> bytes, DType source, const Shape& shape, DType dtype,
                          Device device) {
  WG_REQUIRE(static_cast<int64_t>(bytes.size()) == shape.numel() * size_of(source),
             "shape {} needs {} values, got {}", shape, shape.numel(), bytes.size() / size_of(source));
  const Tensor host = empty(shape, dtype);
  convert_run(host.mutable_bytes(), dtype, bytes.data(), source, host.numel(), 1);
  return host.to(device);
}

Tensor Tensor::to(Device device) const {
  if (device == device_ || !defined()) return *this;
  Tensor result = empty(shape_, dtype_, device);
  result.set_labels(labels().to(device));
  if (is_contiguous()) {
    result.copy_from(*this);
    return result;
  }
  const Tensor host = device.is_cpu() ? result : empty(shape_, dtype_);
  read({host.mutable_bytes(), static_cast<size_t>(nbytes())}, dtype_);
  if (device.is_cuda()) result.copy_from(host);
  return result;
}

void Tensor::copy_from_async(const Tensor& source) const {
  WG_REQUIRE(defined() && source.defined() && is_contiguous() && source.is_contiguous() &&
                 dtype_ == source.dtype_ && numel() == source.numel(),
             "copy_from: needs contiguous tensors of one dtype and size, got {} into {}; kernels::copy_into "
             "converts and follows strides",
             describe(source), describe(*this));
  if (numel() == 0) return;
  const Device gpu = device_.is_cuda() ? device_ : source.device_;
  if (gpu.is_cpu()) return void(std::memmove(mutable_bytes(), source.bytes(), nbytes()));
  const Stream stream = Stream::current(gpu);
  detail::gpu_runtime(gpu).copy(mutable_bytes(), device_, source.bytes(), source.device_, nbytes(),
                                stream.native());
  record_stream(stream);
  source.record_stream(stream);
}

void Tensor::copy_from(const Tensor& source) const {
  copy_from_async(source);
  if (device_ != source.device_) synchronize(device_.is_cuda() ? device_ : source.device_);
}

void Tensor::read(std::span<std::byte> out, DType dtype) const {
  WG_REQUIRE(defined(), "cannot read an undefined tensor");
  if (numel() == 0) return;
  if (device_.is_cpu()) return void(gather(out.data(), dtype, *this));
  // One transfer of everything between the first element and the last beats one per row.
  gather(out.data(), dtype, as_strided({extent()}, {1}).to(Device::cpu()).as_strided(shape_, strides_));
}

}  // namespace wg
