#include <algorithm>
#include <cmath>

#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/kernels/reduce.h>
#include <widegrad/nn/vocabulary.h>

namespace wg::nn {
namespace {

/// Rows [begin, end) of a table, as fp32 on the CPU.
Variable table_rows(const Tensor& table, int64_t begin, int64_t end) {
  return cast(kernels::values_of(table.slice(0, begin, end)).to({}), DType::fp32);
}

double row_distance(const Variable& a, const Variable& b) { return std::sqrt(sum(pow(a - b, 2)).item()); }

/// `near` are the rows nearest to `row`, in order, and `middle` is the mean of all.
bool lies_in_clump(const Variable& row, const std::vector<Variable>& near, const Variable& middle) {
  const double nearest = row_distance(row, near.at(0)), own = row_distance(row, middle);
  double spread = INFINITY;
  for (size_t i = 0; i < near.size(); ++i)
    for (size_t j = 0; j < i; ++j) spread = std::min(spread, row_distance(near[i], near[j]));
  // After a short training the clump is loose. A row that was tuned out of a tight one is then no further
  // from it, but far by that clump's own measure.
  return nearest <= 0.1 * own || (nearest <= 0.5 * own && nearest <= 2 * spread);
}

}  // namespace

std::vector<int32_t> unlearned_tokens(const LanguageModel& model, const std::vector<int32_t>& ids) {
  constexpr int64_t kPiece = 4096, kNeighbours = 8;
  const NoGrad no_grad;
  const Tensor table = model.head().base_weight().value();
  const int64_t count = table.size(0);
  if (ids.empty() || count <= kNeighbours) return {};
  std::vector<Variable> own, distances;
  own.reserve(ids.size());
  for (const int32_t id : ids) own.push_back(table_rows(table, id, id + 1));
  const Variable asked = concat(own, 0);
  Variable middle = own[0] * 0;
  for (int64_t first = 0; first < count; first += kPiece) {
    const Variable piece = table_rows(table, first, std::min(first + kPiece, count));
    middle = middle + sum(piece, 0, true) / float(count);
    // The squares of the distances, but for a term that is the same along each row.
    distances.push_back(sum(piece * piece, 1) - 2 * matmul(asked, transpose(piece)));
  }
  const Variable nearest = topk(concat(distances, 1), kNeighbours + 1, 1, /*largest=*/false).indices;
  std::vector<int32_t> found;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    std::vector<Variable> near;
    for (const int32_t id : nearest.value().select(0, i).to_vector<int32_t>())
      if (id != ids[i]) near.push_back(table_rows(table, id, id + 1));
    if (lies_in_clump(own[i], near, middle)) found.push_back(ids[i]);
  }
  return found;
}

void copy_token(const LanguageModel& model, const ModelSpec& spec, int32_t from, int32_t to) {
  for (const std::string& name : token_tables(spec)) {
    const Variable table = model.parameter(name);
    if (table.size(0) != model.vocab_size()) continue;
    const Tensor values = kernels::clone(table_rows(table.value(), from, from + 1).value());
    const auto write = [&](const Tensor& rows, int64_t row) {
      kernels::modify(rows.slice(0, row, row + 1),
                      [values](const Tensor& own) { kernels::copy_into(own, values.to(own.device())); });
    };
    if (table.requires_grad()) write(table.value(), to);
    for (const auto& [path, module] : model.modules()) {
      const auto* const rows = dynamic_cast<const TokenRows*>(module);
      if (rows == nullptr || path + ".weight" != TokenRows::parameter_for(name)) continue;
      const auto slot = std::ranges::find(rows->ids(), to);
      if (slot != rows->ids().end()) write(rows->parameter("weight").value(), slot - rows->ids().begin());
    }
  }
}

std::vector<std::string> token_tables(const ModelSpec& spec) {
  const int64_t size = spec.vocab_size();
  // Far enough that a table padded to a round size changes too.
  const auto other = spec.with("vocab_size", size > 4096 ? size / 2 : size + 4096).outline();
  std::vector<std::string> names;
  for (const auto& [name, variable] : spec.outline()->parameters()) {
    if (other->parameter(name).shape() != variable.shape()) names.push_back(name);
  }
  return names;
}

void load_with_new_tokens(LanguageModel& model, const ModelSpec& stored,
                          const std::function<void(LanguageModel&)>& load) {
  const RandomScope unseen({});
  // Parameters can be pointed at other memory, and buffers cannot.
  const std::unique_ptr<LanguageModel> smaller =
      model.buffers().empty() ? stored.outline() : stored.build({model.dtype(), model.device(), false});
  struct Table {
    Variable loaded;
    Tensor old_part, new_part;
    int dim;
  };
  std::vector<Table> tables;
  for (const auto& [name, variable] : smaller->parameters()) {
    Tensor part = model.parameter(name).value();
    for (int dim = 0; dim < part.rank(); ++dim) {
      const int64_t old = variable.size(dim), now = part.size(dim);
      if (old == now) continue;
      tables.push_back({variable, part.slice(dim, 0, old), part.slice(dim, old, now), dim});
      part = tables.back().old_part;
    }
    variable.set_value(part);
  }
  load(*smaller);

  for (const auto& [loaded, old_part, new_part, dim] : tables) {
    if (!old_part.is_contiguous()) kernels::copy_into(old_part, loaded.value());
    const Tensor mean = Tensor::empty(old_part.shape().with(dim, 1), DType::fp32, old_part.device());
    kernels::sum_into(mean, old_part, 1 / static_cast<float>(old_part.size(dim)));
    kernels::copy_into(new_part, mean);
  }
  const std::vector<NamedBuffer> from = smaller->buffers(), to = model.buffers();
  for (size_t i = 0; i < to.size(); ++i) {
    WG_REQUIRE(to[i].value.shape() == from.at(i).value.shape(),
               "cannot add tokens to this model: its buffer '{}' grows with the vocabulary", to[i].name);
    kernels::copy_into(to[i].value, from[i].value);
  }
}

}  // namespace wg::nn
