// Look-ups by index, and the sums by index that are their gradients.
#pragma once

#include <string_view>

#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/sink.h>

namespace wg::kernels {

/// Rows of table [count, width] for int32 ids [...], as [..., width]. With `positions` [T, width] and ids
/// [..., T], row t of it is added at position t. An id outside the table is refused on the CPU; on a GPU,
/// where the host cannot see it without waiting, its row is NaN.
Tensor embedding(const Tensor& table, const Tensor& ids, const Tensor& positions = {});

/// dtable[id] (+)= the sum of dy's rows with that id, formed in fp32 in a fixed order and rounded once.
void embedding_backward(const Sink& dtable, const Tensor& dy, const Tensor& ids);

// In the next four, indices are int32, and one outside the dimension is refused on the CPU. On a GPU it picks
// an element with every bit set, which is NaN or -1, and it makes the whole of a sum NaN.

/// y[i][j][k] = x[i][index[i][j][k]][k] for `dim` 1, and so on, for any dtype. `index` has x's shape except
/// along `dim`. One that is expanded over its last dimensions moves whole rows, which is faster.
Tensor gather(const Tensor& x, int dim, const Tensor& index);
/// out[i][index[i][j][k]][k] (+)= source[i][j][k], summed as in embedding_backward.
void scatter_add(const Sink& out, int dim, const Tensor& index, const Tensor& source);

/// y[i][j][k] = x[i][index[j]][k]
Tensor index_select(const Tensor& x, int dim, const Tensor& index);
/// out[i][index[j]][k] (+)= source[i][j][k]
void index_add(const Sink& out, int dim, const Tensor& index, const Tensor& source);

/// int32 [count]: how often each number occurs in `index`. One outside [0, count) is refused on the CPU, and
/// on a GPU makes every count -1. `name` is for errors.
Tensor count_indices(std::string_view name, const Tensor& index, int64_t count);

// Everything is contiguous: ids [rows], y and dy [rows, width]. Row r takes positions[r % T]. Each tensor has
// its own float dtype. The backward always adds, and skips ids outside the table.
WG_BACKENDS(void embedding(const Tensor& y, const Tensor& table, const Tensor& ids, const Tensor& positions))
WG_BACKENDS(void embedding_backward(const Tensor& dtable, const Tensor& dy, const Tensor& ids))

// Everything is contiguous: index [outer, m, lanes], y and source [outer, m, lanes, width], x and out
// [outer, n, lanes, width]. scatter_add always adds.
WG_BACKENDS(void gather(const Tensor& y, const Tensor& x, const Tensor& index))
WG_BACKENDS(void scatter_add(const Tensor& out, const Tensor& source, const Tensor& index))
// Adds to `counts`, whose last place is for the numbers that have no other. Both are contiguous int32.
WG_BACKENDS(void count_indices(const Tensor& counts, const Tensor& index))

namespace detail {

/// Turns an index [outer, m, lanes] into rows of a table [outer * n * lanes, width], for both backends.
struct Picks {
  const int32_t* index;
  int64_t n, m, lanes;

  /// The row that element `at` of the index names, or -1 if that element is outside [0, n).
  WG_HOST_DEVICE int64_t row(int64_t at) const {
    const int64_t chosen = index[at], line = at / lanes;
    return chosen < 0 || chosen >= n ? -1 : (line / m * n + chosen) * lanes + (at - line * lanes);
  }
};

}  // namespace detail

}  // namespace wg::kernels
