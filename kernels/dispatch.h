// What every family's front end shares: the jump to a backend and the common argument checks. Internal.
#pragma once

#include <initializer_list>
#include <string_view>

#include <widegrad/config.h>
#include <widegrad/core/profile.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/staged_sink.h>

#if WG_WITH_CUDA
#define WG_CALL_BACKEND(device, call) ((device).is_cuda() ? cuda::call : cpu::call)
#else
#define WG_CALL_BACKEND(device, call) cpu::call
#endif

/// Calls cpu::function or cuda::function, under that name in the profile. Under ShapesOnly it only evaluates
/// the arguments.
#define WG_ON_DEVICE(device, function, ...)                   \
  do {                                                        \
    if (::wg::shapes_only()) {                                \
      ::wg::kernels::skip_kernel(__VA_ARGS__);                \
    } else {                                                  \
      const ::wg::profile::Scope wg_scope(#function, device); \
      WG_CALL_BACKEND(device, function(__VA_ARGS__));         \
    }                                                         \
  } while (false)

namespace wg::kernels {

template <class... Arguments>
void skip_kernel(const Arguments&... /*arguments*/) {}

/// Refuses unless the `required` tensors are defined, and they and the defined `optional` ones are floats on
/// one device, which it returns.
Device check_floats(std::string_view op, std::initializer_list<Tensor> required,
                    std::initializer_list<Tensor> optional = {});

/// Refuses a defined `x` of another shape. `name` is the argument's.
void check_shape(std::string_view op, std::string_view name, const Tensor& x, const Shape& shape);

/// Refuses anything but int32 on `device`, and on the CPU any value outside [lowest, count).
void check_indices(std::string_view op, std::string_view name, const Tensor& indices, Device device,
                   int64_t lowest, int64_t count);

/// [..., n] as [rows, n].
inline Shape rows_shape(const Shape& shape) { return {shape.without(-1).numel(), shape[-1]}; }

/// A contiguous [rows, n] version of x. Undefined stays undefined.
inline Tensor dense_rows(const Tensor& x) {
  return x.defined() ? contiguous(x).view(rows_shape(x.shape())) : x;
}

/// The gradient of a sum over nothing: clears the sinks that overwrite.
void write_nothing(std::initializer_list<Sink> sinks);

}  // namespace wg::kernels
