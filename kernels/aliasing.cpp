#include <functional>

#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/copy.h>

namespace wg::kernels {
namespace {

const std::byte* past_last_element(const Tensor& x) { return x.bytes() + x.extent() * size_of(x.dtype()); }

}  // namespace

void check_writable(std::string_view op, const Tensor& out) {
  WG_REQUIRE(out.defined(), "{}: the destination is undefined", op);
  for (int dim = 0; dim < out.rank(); ++dim) {
    WG_REQUIRE(out.size(dim) <= 1 || out.stride(dim) > 0, "{}: cannot write to a broadcast view, {}", op,
               describe(out));
  }
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined() || a.numel() == 0 || b.numel() == 0 || shapes_only()) return false;
  const std::less<> before;
  return before(a.bytes(), past_last_element(b)) && before(b.bytes(), past_last_element(a));
}

Tensor elementwise_input(const Tensor& x, const Tensor& out) {
  if (!may_overlap(x, out)) return x;
  const bool in_place = x.bytes() == out.bytes() && x.shape() == out.shape() && x.strides() == out.strides();
  return in_place ? x : clone(x);
}

}  // namespace wg::kernels
