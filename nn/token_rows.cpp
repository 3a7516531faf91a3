#include <set>

#include <widegrad/autograd/layer_ops.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/nn/token_rows.h>

namespace wg::nn {

TokenRows::TokenRows(const Variable& table, std::vector<int32_t> ids, const TokenRows* tied)
    : ids_(std::move(ids)), index_(add_buffer(Tensor::from_vector(ids_, {std::ssize(ids_)}, DType::int32))) {
  const std::set<int32_t> distinct(ids_.begin(), ids_.end());
  WG_REQUIRE(!ids_.empty() && distinct.size() == ids_.size() && *distinct.begin() >= 0 &&
                 *distinct.rbegin() < table.size(0),
             "LoRA: the rows to train need different ids from 0 to {}", table.size(0) - 1);
  if (tied != nullptr) {
    weight_ = tie_parameter("weight", tied->weight_);
    return;
  }
  const Tensor rows = Tensor::empty({std::ssize(ids_), table.size(1)});
  for (int64_t i = 0; i < rows.size(0); ++i)
    kernels::copy_into(rows.select(0, i), kernels::values_of(table.value().select(0, ids_[i])).to({}));
  weight_ = add_parameter("weight", rows);
}

std::string TokenRows::parameter_for(std::string_view table) {
  return fmt::format("{}{}.weight", table.substr(0, table.rfind('.') + 1), kName);
}

Variable TokenRows::replace(const Variable& looked_up, const Tensor& tokens) const {
  const Variable matches = cast(eq(reshape(tokens, tokens.shape().inserted(-1, 1)), index_), DType::fp32);
  const auto [found, slot] = max(matches, -1, /*keep_dim=*/true);
  const Variable own = embedding(weight_, reshape(slot, tokens.shape()).value());
  return where(gt(found, 0), cast(own, looked_up.dtype()), looked_up);
}

Variable TokenRows::change(const Variable& table) const {
  return cast(weight_, DType::fp32) - cast(index_select(table, 0, index_), DType::fp32);
}

Variable TokenRows::offsets(const Variable& x, const Variable& table) const {
  return linear(cast(x, DType::fp32), change(table));
}

Variable TokenRows::add_offsets(const Variable& product, const Variable& x, const Variable& table) const {
  return index_add(product, -1, index_, cast(offsets(x, table), product.dtype()));
}

Variable TokenRows::merged(const Variable& table) const {
  return cast(index_add(cast(table, DType::fp32), 0, index_, change(table)), table.dtype());
}

}  // namespace wg::nn
