#include <widegrad/kernels/along.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/topk.h>

namespace wg::kernels {

Tensor top_indices(std::string_view name, const Tensor& x, int64_t k, int dim, bool largest) {
  const Tensor values = floats_or_int32(name, x);
  const int64_t n = x.size(check_dim(name, x, dim));
  WG_REQUIRE(k >= 0 && k <= n, "{}: cannot take {} of the {} element(s) along dimension {} of shape {}", name,
             k, n, dim, x.shape());
  WG_REQUIRE(n <= INT32_MAX, "{}: int32 cannot index {} elements; take one dimension at a time", name, n);
  const Tensor rows = values.transpose(dim, -1);
  const Tensor indices = Tensor::empty(rows.shape().with(-1, k), DType::int32, x.device());
  if (indices.numel() > 0)
    WG_ON_DEVICE(x.device(), top_indices, dense_rows(indices), dense_rows(rows), largest);
  return contiguous(indices.transpose(dim, -1));
}

}  // namespace wg::kernels
