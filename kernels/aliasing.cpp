#include <utility>

#include <widegrad/core/lender.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/copy.h>

namespace wg::kernels {
namespace {

/// Lent memory need not be present, so it is known by its lender and its offset there.
std::pair<const void*, uintptr_t> address_of(const Tensor& x) {
  const auto [lender, offset] = wg::detail::Loan::of(x);
  return {lender, lender != nullptr ? offset : reinterpret_cast<uintptr_t>(x.bytes())};
}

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
  const auto [lender_a, first_a] = address_of(a);
  const auto [lender_b, first_b] = address_of(b);
  return lender_a == lender_b && first_a < first_b + b.extent() * size_of(b.dtype()) &&
         first_b < first_a + a.extent() * size_of(a.dtype());
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.defined() && b.defined() && a.shape() == b.shape() && a.strides() == b.strides() &&
         address_of(a) == address_of(b);
}

Tensor elementwise_input(const Tensor& x, const Tensor& out) {
  return !may_overlap(x, out) || is_same_view(x, out) ? x : clone(x);
}

}  // namespace wg::kernels
