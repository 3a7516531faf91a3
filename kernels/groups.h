// Tokens sorted into groups, as a mixture of experts needs them, and a matrix product for each group.
#pragma once

#include <vector>

#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/sink.h>

namespace wg::kernels {

/// A row for each choice that a token makes. Each group's rows follow one another, in the order of their
/// tokens. On a GPU rows of zeros pad each group to one of a few sizes, since each size needs a plan.
class Groups {
 public:
  /// `choices` is int32 [..., k], with numbers below `count`. The host waits for the groups' sizes, which
  /// under ShapesOnly are taken to be even.
  Groups(const Tensor& choices, int64_t count);

  int64_t count() const { return std::ssize(edges_) - 1; }
  int64_t rows() const { return edges_.back(); }
  /// int32 [count]: the choices in each group.
  const Tensor& sizes() const { return sizes_; }
  /// Shaped like the choices: the row of each.
  const Tensor& slots() const { return slots_; }

  /// One group's rows of x [rows, n].
  Tensor rows_of(const Tensor& x, int64_t group) const {
    return x.slice(0, edges_[group], edges_[group + 1]);
  }
  Sink rows_of(const Sink& x, int64_t group) const {
    return x ? Sink(rows_of(x.tensor, group), x.accumulate) : x;
  }
  bool is_empty(int64_t group) const { return edges_[group] == edges_[group + 1]; }

 private:
  Tensor sizes_, slots_;
  std::vector<int64_t> edges_ = {0};
};

// In the next three, x is [..., n] with a row for each token, and `rows` is [groups.rows(), n]. `gates` is
// shaped like the choices, and all ones if it is left out.

/// Each choice's row (+)= its gate times its token's x.
void spread_into(const Sink& rows, const Tensor& x, const Groups& groups, const Tensor& gates = {});
/// Each token's x (+)= the sum over its choices of the gate times the row.
void collect_into(const Sink& x, const Tensor& rows, const Groups& groups, const Tensor& gates = {});
/// Each choice's gate (+)= its row . its token's x
void choice_dots_into(const Sink& gates, const Tensor& x, const Tensor& rows, const Groups& groups);

/// out [rows, n] (+)= each group's rows of a [rows, k] @ its matrix of b [groups, k, n].
void grouped_matmul_into(const Sink& out, const Tensor& a, const Tensor& b, const Groups& groups);
/// Each group's matrix of out [groups, m, n] (+)= its rows of a [rows, m], transposed, @ those of b [rows,
/// n].
void grouped_outer_into(const Sink& out, const Tensor& a, const Tensor& b, const Groups& groups);

// Everything is contiguous: x [tokens, n], rows [any, n], and slots and gates [tokens, k].
WG_BACKENDS(void spread(const Sink& rows, const Tensor& x, const Tensor& slots, const Tensor& gates))
WG_BACKENDS(void collect(const Sink& x, const Tensor& rows, const Tensor& slots, const Tensor& gates))
WG_BACKENDS(void choice_dots(const Sink& gates, const Tensor& x, const Tensor& rows, const Tensor& slots))

}  // namespace wg::kernels
