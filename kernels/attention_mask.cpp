#include <widegrad/kernels/attention_mask.h>
#include <widegrad/kernels/dispatch.h>

namespace wg::kernels {

Documents::Documents(const Tensor& ids, int64_t most) {
  WG_REQUIRE(ids.defined() && ids.dtype() == DType::int32 && ids.rank() == 2 && ids.numel() <= INT32_MAX,
             "Documents: needs int32 ids [batch, T], fewer than 2^31 in all, got {}", describe(ids));
  WG_REQUIRE(
      most == 0 || most >= ids.size(0),
      "Documents: a bound of {} is too low for {} rows, each of which holds a document; 0 means no bound",
      most, ids.size(0));
  for (Tensor* x : {&positions_, &begins_, &ends_}) *x = Tensor::empty_like(ids);
  if (ids.numel() == 0) return;
  if (most > 0) starts_ = Tensor::empty({std::min(most, ids.numel()) + 1}, DType::int32, ids.device());
  WG_ON_DEVICE(ids.device(), find_documents, *this, contiguous(ids));
}

void Documents::require_for(std::string_view op, const Tensor& x) const {
  WG_REQUIRE(
      !defined() || (positions_.shape() == Shape{x.size(0), x.size(1)} && positions_.device() == x.device()),
      "{}: the documents come from ids {}, but need an id for each token of {}", op, describe(positions_),
      describe(x));
}

}  // namespace wg::kernels
