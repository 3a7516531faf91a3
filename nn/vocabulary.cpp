#include <algorithm>

#include <widegrad/autograd/modes.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/kernels/reduce.h>
#include <widegrad/nn/vocabulary.h>

namespace wg::nn {

void copy_token(const LanguageModel& model, const ModelSpec& spec, int32_t from, int32_t to) {
  for (const std::string& name : token_tables(spec)) {
    const Variable table = model.parameter(name);
    if (table.size(0) != model.vocab_size()) continue;
    const Tensor values = kernels::clone(kernels::values_of(table.value().slice(0, from, from + 1)));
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
