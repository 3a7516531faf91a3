#include <widegrad/kernels/aliasing.h>
#include <widegrad/kernels/along.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/embedding.h>
#include <widegrad/kernels/exact.h>

namespace wg::kernels {
namespace {

/// Checks a table against its ids and returns the shape of the rows that they pick.
Shape looked_up_shape(const Tensor& table, const Tensor& ids) {
  WG_REQUIRE(table.rank() == 2, "embedding: the table must be [count, width], got {}", table.shape());
  check_indices("embedding", "ids", ids, table.device(), 0, table.size(0));
  return ids.shape().inserted(-1, table.size(1));
}

/// A checked index along one dimension of a table, in the layout that the backends take.
class Lookup {
 public:
  /// For gather and scatter_add.
  static Lookup of_elements(const char* op, const Tensor& table, int dim, const Tensor& index) {
    dim = check_dim(op, table, dim);
    WG_REQUIRE(index.defined() && index.rank() == table.rank() &&
                   index.shape().with(dim, 0) == table.shape().with(dim, 0),
               "{}: the index is {}, but needs shape {} outside dimension {}", op, describe(index),
               table.shape(), dim);
    Tensor compact = index;
    while (compact.rank() > dim + 1 && compact.stride(-1) == 0 && compact.size(-1) > 0) {
      compact = compact.select(-1, 0);
    }
    check_indices(op, "index", compact, table.device(), 0, table.size(dim));
    return {table.shape(), dim, compact};
  }

  /// For index_select and index_add.
  static Lookup of_slices(const char* op, const Tensor& table, int dim, const Tensor& index) {
    dim = check_dim(op, table, dim);
    check_indices(op, "index", index, table.device(), 0, table.size(dim));
    WG_REQUIRE(index.rank() <= 1, "{}: the index needs one dimension, got shape {}; reshape it", op,
               index.shape());
    const Shape leading(std::span(table.shape().begin(), dim));
    return {table.shape(), dim, index.expand(leading.inserted(-1, index.numel()))};
  }

  Tensor pick_from(const Tensor& x) const {
    Tensor y = Tensor::empty(picked_, x.dtype(), x.device());
    if (y.numel() > 0) WG_ON_DEVICE(x.device(), gather, as_rows(y), as_rows(contiguous(x)), index_);
    return y;
  }

  void add_to(const char* op, const Sink& out, const Tensor& source) const {
    const Device device = check_floats(op, {out.tensor, source});
    check_writable(op, out.tensor);
    check_shape(op, "the source", source, picked_);
    const Tensor terms = may_overlap(source, out.tensor) ? clone(source) : contiguous(source);
    const StagedSink staged(out);
    write_nothing({staged.sink()});  // elements that no index names
    if (terms.numel() > 0 && out.tensor.numel() > 0) {
      WG_ON_DEVICE(device, scatter_add, as_rows(staged.sink().tensor), as_rows(terms), index_);
    }
    staged.commit();
  }

 private:
  /// `index` lacks the table's last dimensions, if it is the same all along them.
  Lookup(const Shape& table, int dim, const Tensor& index)
      : dim_(dim),
        picked_(table.with(dim, index.size(dim))),
        width_(numel_between(table, index.rank(), table.rank())),
        index_(contiguous(index).view(
            {numel_between(table, 0, dim), index.size(dim), numel_between(table, dim + 1, index.rank())})) {}

  Tensor as_rows(const Tensor& x) const {
    return x.view({index_.size(0), x.size(dim_), index_.size(2), width_});
  }

  int dim_;
  Shape picked_;
  int64_t width_;
  Tensor index_;
};

}  // namespace

Tensor embedding(const Tensor& table, const Tensor& ids, const Tensor& positions) {
  const Device device = check_floats("embedding", {table}, {positions});
  Tensor y = Tensor::empty(looked_up_shape(table, ids), table.dtype(), device);
  if (positions.defined())
    check_shape("embedding", "the positions", positions, {ids.size(-1), table.size(1)});
  if (y.numel() > 0) {
    WG_ON_DEVICE(device, embedding, dense_rows(y), contiguous(table), contiguous(ids).view({-1}),
                 contiguous(positions));
  }
  return y;
}

void embedding_backward(const Sink& dtable, const Tensor& dy, const Tensor& ids) {
  const Device device = check_floats("embedding", {dtable.tensor, dy});
  check_shape("embedding", "dy", dy, looked_up_shape(dtable.tensor, ids));
  const StagedSink staged(dtable);
  write_nothing({staged.sink()});  // rows that no id names
  if (dy.numel() > 0) {
    WG_ON_DEVICE(device, embedding_backward, staged.sink().tensor, dense_rows(dy),
                 contiguous(ids).view({-1}));
  }
  staged.commit();
}

Tensor gather(const Tensor& x, int dim, const Tensor& index) {
  return Lookup::of_elements("gather", x, dim, index).pick_from(x);
}

void scatter_add(const Sink& out, int dim, const Tensor& index, const Tensor& source) {
  Lookup::of_elements("scatter_add", out.tensor, dim, index).add_to("scatter_add", out, source);
}

Tensor index_select(const Tensor& x, int dim, const Tensor& index) {
  return Lookup::of_slices("index_select", x, dim, index).pick_from(x);
}

void index_add(const Sink& out, int dim, const Tensor& index, const Tensor& source) {
  Lookup::of_slices("index_add", out.tensor, dim, index).add_to("index_add", out, source);
}

Tensor count_indices(std::string_view name, const Tensor& index, int64_t count) {
  WG_REQUIRE(count >= 0 && count < INT32_MAX, "{}: the count has to be from 0 to 2^31 - 2, got {}", name,
             count);
  check_indices(name, "indices", index, index.device(), 0, count);
  WG_REQUIRE(index.numel() <= INT32_MAX, "{}: int32 cannot count {} indices", name, index.numel());
  const Tensor counts = Tensor::zeros({count + 1}, DType::int32, index.device());
  if (index.numel() > 0) WG_ON_DEVICE(index.device(), count_indices, counts, contiguous(index));
  Tensor result = Tensor::empty({count}, DType::int32, index.device());
  exact_into(name, result, Exact::where, counts.select(0, count), -1, counts.slice(0, 0, count));
  return result;
}

}  // namespace wg::kernels
