// TokenRows: a few rows of a frozen embedding or head that train, in the place of the table's own.
#pragma once

#include <widegrad/nn/module.h>

namespace wg::nn {

/// Its "weight" has a row for each id. It is the child "token_rows" of the layer that has the table.
class TokenRows : public Module {
 public:
  static constexpr const char* kName = "token_rows";

  /// They start as the table's. With `tied`, they are those of another layer with the same table.
  TokenRows(const Variable& table, std::vector<int32_t> ids, const TokenRows* tied = nullptr);

  /// The name of the rows' parameter, for that of a table's.
  static std::string parameter_for(std::string_view table);

  const std::vector<int32_t>& ids() const { return ids_; }
  /// `looked_up` [..., width], which the table gave for `tokens`, with these rows where they apply.
  Variable replace(const Variable& looked_up, const Tensor& tokens) const;
  /// What these rows change of the product x [..., width] with `table`: fp32 [..., ids].
  Variable offsets(const Variable& x, const Variable& table) const;
  /// `product` with those added.
  Variable add_offsets(const Variable& product, const Variable& x, const Variable& table) const;
  /// A copy of the whole table with these rows.
  Variable merged(const Variable& table) const;

 private:
  Variable change(const Variable& table) const;

  std::vector<int32_t> ids_;
  const Tensor& index_;
  Variable weight_;
};

}  // namespace wg::nn
