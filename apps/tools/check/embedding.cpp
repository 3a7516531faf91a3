#include <cmath>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/embedding.h>

namespace wg::check {
namespace {

struct EmbeddingCase {
  int64_t batch, length, count, width;
  Form table, dtable;
  bool positions;
  Layout ids = dense;
};

void add_embedding(Table& table, const EmbeddingCase& c) {
  const std::string name =
      fmt::format("embedding of [{}, {}] in [{}, {}] {}{}, dtable {}", c.batch, c.length, c.count, c.width,
                  c.table, c.positions ? " with positions" : "", c.dtable);
  table.add(name, [c](Trial& trial) {
    const int64_t rows = c.batch * c.length;
    const Shape shape = {c.batch, c.length, c.width};
    std::vector<double> chosen(rows);
    for (double& id : chosen) id = static_cast<double>(trial.dice.between(0, c.count - 1));
    chosen.front() = 0;
    chosen.back() = static_cast<double>(c.count - 1);
    const Operand ids = trial.input({c.batch, c.length}, {int32, c.ids}, chosen);
    const Operand weights = trial.input({c.count, c.width}, c.table), dy = trial.input(shape, c.table);
    const Operand places = trial.input({c.length, c.width}, c.table);

    std::vector<double> y, grad(c.count * c.width);
    for (int64_t row = 0; row < rows; ++row) {
      const auto id = static_cast<int64_t>(ids[row]);
      for (int64_t i = 0; i < c.width; ++i) {
        y.push_back(weights[id * c.width + i] + (c.positions ? places[row % c.length * c.width + i] : 0));
        grad[id * c.width + i] += dy[row * c.width + i];
      }
    }
    trial.expect("y", kernels::embedding(weights.tensor, ids.tensor, c.positions ? places.tensor : Tensor()),
                 shape, c.table.dtype, y);
    const Operand dtable = trial.output({c.count, c.width}, c.dtable);
    kernels::embedding_backward(dtable.sink(), dy.tensor, ids.tensor);
    trial.expect("dtable", dtable, grad, {std::sqrt(1 + rows / c.count)});
  });
}

/// How an index is given: one for each element, the same with its last dimension expanded, or one for each
/// slice.
enum class Indexing { elements, rows, slices };

struct LookupCase {
  Indexing indexing;
  Shape shape;
  int dim;
  int64_t picks;
  Form x, sums;
  Layout index = dense;
};

void add_lookup(Table& table, const LookupCase& c) {
  constexpr const char* kNames[] = {"gather", "gather rows", "index_select"};
  const std::string name =
      fmt::format("{} {} along {} of {} {}, sums {}", kNames[static_cast<int>(c.indexing)], c.picks, c.dim,
                  c.shape, c.x, c.sums);
  table.add(name, [c](Trial& trial) {
    const int64_t n = c.shape[c.dim], inner = contiguous_strides(c.shape)[c.dim];
    const Shape shape = c.shape.with(c.dim, c.picks);
    const bool slices = c.indexing == Indexing::slices;
    const Shape given = slices ? Shape{c.picks} : c.indexing == Indexing::rows ? shape.with(-1, 1) : shape;
    std::vector<double> chosen(given.numel());
    for (double& id : chosen) id = static_cast<double>(trial.dice.between(0, n - 1));
    const Operand index = trial.input(given, {int32, c.index}, chosen);
    const bool floats = is_float(c.x.dtype);
    const Operand x =
        floats ? trial.input(c.shape, c.x)
               : trial.input(c.shape, c.x,
                             trial.dice.values(c.shape.numel(), 30, c.x.dtype == uint8 ? 128 : 0x1p30));
    const Operand terms = trial.input(shape, floats ? c.x : Form());

    std::vector<double> y, sums(c.shape.numel());
    for (int64_t i = 0; i < shape.numel(); ++i) {
      const auto id =
          static_cast<int64_t>(index[slices ? i / inner % c.picks : broadcast_source(i, shape, given)]);
      const int64_t at = (i / inner / c.picks * n + id) * inner + i % inner;
      y.push_back(x[at]);
      sums[at] += terms[i];
    }
    const Tensor ids = slices ? index.tensor : index.tensor.expand(shape);
    trial.expect("y", (slices ? kernels::index_select : kernels::gather)(x.tensor, c.dim, ids), shape,
                 c.x.dtype, y, {0, 0});
    const Operand out = trial.output(c.shape, c.sums);
    (slices ? kernels::index_add : kernels::scatter_add)(out.sink(), c.dim, ids, terms.tensor);
    trial.expect("sums", out, sums, {std::sqrt(1 + c.picks / n)});
  });
}

void add_fixed_lookups(Table& table) {
  for (const Indexing indexing : {Indexing::elements, Indexing::rows, Indexing::slices}) {
    for (const DType dtype : {fp32, bf16, int32, uint8}) {
      add_lookup(table, {indexing, {11, 8}, 1, 2, {dtype}, adding(fp32)});
      add_lookup(table, {indexing, {2, 5, 3, 4}, 1, 7, {dtype}, {bf16, ragged}, transposed});
    }
    add_lookup(table, {indexing, {9, 16}, 0, 5, {fp16, shifted}, adding(fp16)});
    add_lookup(table, {indexing, {3, 4}, 0, 0, {fp32}, {fp32}});
    // One index, so often that a bf16 running sum would lose its terms.
    add_lookup(table, {indexing, {2, 1, 2}, 1, 300, {bf16}, adding(bf16)});
  }
  add_lookup(table, {Indexing::slices, {9, 768}, 0, 70, {bf16}, adding(bf16)});
  add_lookup(table, {Indexing::elements, {2, 50257}, 1, 1, {bf16}, {fp32}});
}

void add_fixed_embeddings(Table& table) {
  for (const DType dtype : {fp32, bf16, fp16}) {
    add_embedding(table, {1, 1, 5, 8, {dtype}, {fp32}, false});
    add_embedding(table, {1, 7, 65, 13, {dtype}, adding(fp32), true});
    add_embedding(table, {4, 25, 11, 24, {dtype}, adding(dtype), true});
    add_embedding(table, {8, 13, 65, 16, {dtype, shifted}, {dtype, ragged}, false, transposed});
  }
  add_embedding(table, {2, 12, 9, 768, {bf16}, adding(fp32), true});
  add_embedding(table, {1, 7, 50257, 2, {bf16}, {fp32}, false});
  // One id, so often that a bf16 running sum would lose its terms.
  add_embedding(table, {1, 1024, 1, 20, {bf16}, adding(bf16), false});
  add_embedding(table, {7, 100, 5, 16, {bf16}, adding(fp32), true});
  add_fixed_lookups(table);
}

void add_random_embedding(Table& table, Dice& dice) {
  if (dice.flip()) {
    const Shape shape = dice.shape(1, 3);
    return add_lookup(table, {dice.pick({Indexing::elements, Indexing::rows, Indexing::slices}), shape,
                              static_cast<int>(dice.between(-shape.rank(), shape.rank() - 1)),
                              dice.between(1, 6), dice.input(), dice.sink(), dice.layout()});
  }
  add_embedding(table, {dice.between(1, 4), dice.size(20), dice.size(40), dice.size(50), dice.input(),
                        dice.sink(), dice.flip(), dice.layout()});
}

}  // namespace

const Family kEmbedding = {"embedding", add_fixed_embeddings, add_random_embedding};

}  // namespace wg::check
