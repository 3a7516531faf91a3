#include <algorithm>
#include <vector>

#include <fmt/ranges.h>

#include <widegrad/apps/data/dataset.h>
#include <widegrad/apps/data/packing.h>
#include <widegrad/core/file.h>
#include <widegrad/kernels/softmax.h>

namespace wg::data {
namespace {

void require_example(const Dataset& dataset, int64_t index) {
  WG_REQUIRE(index >= 0 && index < dataset.size(), "example {} is outside a data set of {}", index,
             dataset.size());
}

std::string list_field_names(const Fields& fields) {
  std::string names;
  for (const auto& field : fields) names += (names.empty() ? "" : ", ") + field.first;
  return names;
}

/// So that a model keeps the records of a row apart, even if it is given only the tokens.
Batch with_documents_on_inputs(Batch batch) {
  if (batch.fields.contains(kDocumentsField) && batch.inputs.dtype() == DType::int32)
    batch.inputs.set_labels(batch.fields.at(kDocumentsField));
  return batch;
}

}  // namespace

Tensor Batch::field(const std::string& name) const {
  WG_REQUIRE(!fields.empty(),
             "the batch has no field '{}', nor any other; declare it in the data set's layout()", name);
  WG_REQUIRE(fields.contains(name), "the batch has no field '{}'; its fields are {}", name,
             list_field_names(fields));
  return fields.at(name);
}

Batch Batch::slice(int64_t begin, int64_t end) const {
  with_documents_on_inputs(*this);  // a part cannot be given any
  return map([&](const Tensor& rows) { return rows.slice(0, begin, end); });
}

Batch Batch::map(const std::function<Tensor(const Tensor&)>& change) const {
  Batch result = {change(inputs), change(targets)};
  for (const auto& [name, rows] : fields) result.fields[name] = change(rows);
  return with_documents_on_inputs(std::move(result));
}

Batch empty_batch(const ExampleLayout& layout, int64_t rows, Device device) {
  Batch batch = {Tensor::empty(layout.input_shape.inserted(0, rows), layout.input_dtype, device),
                 Tensor::empty(layout.target_shape.inserted(0, rows), layout.target_dtype, device)};
  for (const auto& [name, field] : layout.fields)
    batch.fields[name] = Tensor::empty(field.shape.inserted(0, rows), field.dtype, device);
  return with_documents_on_inputs(std::move(batch));
}

std::string difference(const Fingerprint& before, const Fingerprint& now) {
  Fingerprint all = before;
  all.insert(now.begin(), now.end());
  std::vector<std::string> changes;
  for (const auto& fact : all) {
    const std::string& key = fact.first;
    const auto value = [&](const Fingerprint& facts) {
      return facts.contains(key) ? facts.at(key) : "absent";
    };
    if (value(before) != value(now)) {
      changes.push_back(fmt::format("{} was {} and is now {}", key, value(before), value(now)));
    }
  }
  return fmt::to_string(fmt::join(changes, "; "));
}

int64_t Dataset::target_count(int64_t /*index*/) const { return layout().target_shape.numel(); }

Fingerprint Dataset::fingerprint() const {
  const int64_t samples = std::min<int64_t>(size(), 16);
  Checksum sum;
  const auto add = [&](const Tensor& part) { sum.add({part.bytes(), static_cast<size_t>(part.nbytes())}); };
  for (int64_t i = 0; i < samples; ++i) {
    const int64_t index = i + 1 < samples ? size() / samples * i : size() - 1;
    const Batch example = read_batch(*this, {&index, 1});
    add(example.inputs);
    add(example.targets);
    for (const auto& field : example.fields) add(field.second);
  }
  const ExampleLayout shapes = layout();
  Fingerprint facts = {{"examples", std::to_string(size())},
                       {"input", fmt::format("{}{}", shapes.input_dtype, shapes.input_shape)},
                       {"target", fmt::format("{}{}", shapes.target_dtype, shapes.target_shape)},
                       {"checksum", sum.hex()}};
  for (const auto& [name, field] : shapes.fields)
    facts["field." + name] = fmt::format("{}{}", field.dtype, field.shape);
  return facts;
}

void Dataset::read_fields(int64_t /*index*/, const Fields& fields) const {
  refuse("the data set's layout() declares the fields {}, so it has to override read_fields()",
         list_field_names(fields));
}

void read_batch_into(const Batch& out, const Dataset& dataset, std::span<const int64_t> indices) {
  WG_REQUIRE(std::ssize(indices) <= out.size(), "a batch of {} examples does not fit in room for {}",
             indices.size(), out.size());
  const ExampleLayout layout = dataset.layout();
  const auto require_rows = [](const Tensor& rows, const Shape& shape, DType dtype) {
    WG_REQUIRE(rows.device().is_cpu() && rows.is_contiguous() && rows.dtype() == dtype &&
                   rows.shape().without(0) == shape,
               "read_batch_into: needs contiguous rows of {}{} on the CPU, got {}", dtype, shape,
               describe(rows));
  };
  require_rows(out.inputs, layout.input_shape, layout.input_dtype);
  require_rows(out.targets, layout.target_shape, layout.target_dtype);
  for (const auto& [name, field] : layout.fields) require_rows(out.field(name), field.shape, field.dtype);
  Fields fields;
  for (int64_t row = 0; row < std::ssize(indices); ++row) {
    require_example(dataset, indices[row]);
    dataset.read(indices[row], out.inputs.select(0, row), out.targets.select(0, row));
    for (const auto& field : layout.fields) fields[field.first] = out.field(field.first).select(0, row);
    if (!fields.empty()) dataset.read_fields(indices[row], fields);
  }
}

Batch read_batch(const Dataset& dataset, std::span<const int64_t> indices, Device device) {
  const Batch batch = empty_batch(dataset.layout(), std::ssize(indices));
  read_batch_into(batch, dataset, indices);
  return batch.map([&](const Tensor& rows) { return rows.to(device); });
}

int64_t count_targets(const Dataset& dataset, std::span<const int64_t> indices) {
  int64_t count = 0;
  for (const int64_t index : indices) {
    require_example(dataset, index);
    count += dataset.target_count(index);
  }
  return count;
}

TensorDataset::TensorDataset(const Tensor& inputs, const Tensor& targets, const Fields& fields) {
  const auto has_rows = [](const Tensor& t) { return t.defined() && t.rank() > 0 && t.is_contiguous(); };
  WG_REQUIRE(has_rows(inputs) && has_rows(targets) && inputs.size(0) == targets.size(0),
             "TensorDataset: needs two contiguous tensors with one row per example, got {} and {}",
             describe(inputs), describe(targets));
  for (const auto& [name, rows] : fields) {
    WG_REQUIRE(has_rows(rows) && rows.size(0) == inputs.size(0),
               "TensorDataset: the field '{}' needs a contiguous tensor with {} rows, got {}", name,
               inputs.size(0), describe(rows));
  }
  rows_ = Batch{inputs, targets, fields}.map([](const Tensor& rows) { return rows.to(Device::cpu()); });
}

ExampleLayout TensorDataset::layout() const {
  ExampleLayout layout = {rows_.inputs.shape().without(0), rows_.inputs.dtype(),
                          rows_.targets.shape().without(0), rows_.targets.dtype()};
  for (const auto& [name, rows] : rows_.fields) layout.fields[name] = {rows.shape().without(0), rows.dtype()};
  return layout;
}

void TensorDataset::read_fields(int64_t index, const Fields& fields) const {
  for (const auto& [name, out] : fields) out.copy_from(rows_.field(name).select(0, index));
}

void TensorDataset::read(int64_t index, const Tensor& input, const Tensor& target) const {
  input.copy_from(rows_.inputs.select(0, index));
  target.copy_from(rows_.targets.select(0, index));
}

int64_t TensorDataset::target_count(int64_t index) const {
  const Tensor row = rows_.targets.select(0, index);
  if (row.dtype() != DType::int32) return row.numel();
  const auto* ids = row.data<int32_t>();
  return row.numel() - std::count(ids, ids + row.numel(), kernels::kIgnoreTarget);
}

}  // namespace wg::data
