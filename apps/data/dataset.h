// Dataset: the interface through which the trainer reads any data.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>

#include <widegrad/core/tensor.h>

namespace wg::data {

/// What an example has beside its input and target, by name: document ids, positions or weights, say.
using Fields = std::map<std::string, Tensor>;

struct FieldLayout {
  Shape shape;
  DType dtype = DType::fp32;
};

/// The shapes and dtypes of one example.
struct ExampleLayout {
  Shape input_shape;
  DType input_dtype = DType::fp32;
  Shape target_shape;
  DType target_dtype = DType::fp32;
  std::map<std::string, FieldLayout> fields = {};
};

/// Examples stacked along a new first dimension.
struct Batch {
  Tensor inputs, targets;
  Fields fields = {};

  int64_t size() const { return inputs.size(0); }
  /// Refuses a name that the batch lacks.
  Tensor field(const std::string& name) const;
  /// A view of examples [begin, end).
  Batch slice(int64_t begin, int64_t end) const;
  /// This batch with `change` applied to each of its tensors.
  Batch map(const std::function<Tensor(const Tensor&)>& change) const;
};

/// Room for `rows` examples.
Batch empty_batch(const ExampleLayout& layout, int64_t rows, Device device = {});

/// Named facts that identify data, such as {"tokens", "1115394"}. A checkpoint keeps them, so that a run does
/// not resume on other data. They leave out paths, because data may move.
using Fingerprint = std::map<std::string, std::string>;

/// What differs, such as "tokens was 1000 and is now 1200". Empty when nothing does.
std::string difference(const Fingerprint& before, const Fingerprint& now);

/// Examples with random access. Example i is always the same, on every rank. Several threads may call the
/// methods at once. Several ranks read two steps ahead, so there read() must not wait for a step to end.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  virtual ExampleLayout layout() const = 0;
  /// Writes one example into two contiguous CPU tensors that are shaped as layout() says.
  virtual void read(int64_t index, const Tensor& input, const Tensor& target) const = 0;
  /// How many of an example's targets count towards the loss; by default, all. Every rank asks this of every
  /// example in a step, so it has to be cheap.
  virtual int64_t target_count(int64_t index) const;
  /// By default: the size, the layout and a checksum of a few examples.
  virtual Fingerprint fingerprint() const;
  /// Like read(), for the fields that layout() declares. It is called only if there are any.
  virtual void read_fields(int64_t index, const Fields& fields) const;
};

/// Reads examples into the first rows of `out`, which is on the CPU.
void read_batch_into(const Batch& out, const Dataset& dataset, std::span<const int64_t> indices);
Batch read_batch(const Dataset& dataset, std::span<const int64_t> indices, Device device = {});

/// The sum of the examples' target counts: what a step's loss is divided by.
int64_t count_targets(const Dataset& dataset, std::span<const int64_t> indices);

/// Examples held in memory: the rows of contiguous tensors. Targets of int32 that equal kIgnoreTarget do
/// not count.
class TensorDataset : public Dataset {
 public:
  TensorDataset(const Tensor& inputs, const Tensor& targets, const Fields& fields = {});

  int64_t size() const override { return rows_.size(); }
  ExampleLayout layout() const override;
  void read(int64_t index, const Tensor& input, const Tensor& target) const override;
  int64_t target_count(int64_t index) const override;
  void read_fields(int64_t index, const Fields& fields) const override;

 private:
  Batch rows_;
};

}  // namespace wg::data
