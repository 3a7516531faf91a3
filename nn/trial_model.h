// A model with random weights, and what verify() reads from its passes. Internal.
#pragma once

#include <widegrad/nn/language_model.h>

namespace wg::nn::detail {

/// A name with only its first number, or with all but that. So "blocks.3.experts.7.up"
/// is "blocks.#.experts.7.up" with Numbers::inner and "blocks.3.experts.#.up" with Numbers::outer.
enum class Numbers : uint8_t { outer, inner };
std::string name_with(Numbers kept, const std::string& name);

/// Random tensors, each made once. Models that draw from it share their memory, so nothing may write to them.
class TrialValues {
 public:
  explicit TrialValues(Device device) : device_(device) {}

  Device device() const { return device_; }
  /// Matrices keep the size of what they multiply. Anything else is between 0 and 1, which suits a gain, a
  /// decay and a logarithm. Names that differ only in their block get the same tensor.
  Tensor of(const std::string& name, const Shape& shape, DType dtype = DType::fp32);

 private:
  Device device_;
  std::map<std::string, Tensor> tensors_;
};

/// The stream before and after each block of a pass, and then the hidden states.
struct Trace {
  std::vector<const Module*> blocks;  ///< Each twice.
  std::vector<Tensor> streams;

  /// Some rows, and some tokens of them.
  Trace part(int64_t first_row, int64_t rows, int64_t first_token, int64_t tokens) const;
};

/// A few random sums of a gradient, which stand in for it.
struct Sketch {
  std::vector<double> sums;
  bool is_wide = false;  ///< It has values that bf16 cannot hold.
};
using Sketches = std::map<std::string, Sketch>;

class TrialModel {
 public:
  TrialModel(const std::function<std::unique_ptr<LanguageModel>()>& build, TrialValues& values,
             DType dtype = DType::fp32);

  LanguageModel* operator->() const { return model_.get(); }
  LanguageModel& operator*() const { return *model_; }
  /// Gives a parameter its trial values.
  void randomize(const NamedParameter& parameter) const;
  /// The length of a trial's rows.
  int64_t length() const;
  /// Random rows of that length, from so many of the model's ids.
  Tensor tokens(int64_t rows, uint64_t seed, int64_t ids = INT32_MAX) const;

  /// Puts the buffers back as they were built.
  void reset() const;
  Trace trace(const Tensor& tokens, KvCache* cache = nullptr, const Documents& documents = {}) const;
  /// Runs a backward pass from `loss`, adds to `sketches`, and keeps no gradient.
  void backward(const Variable& loss, Sketches& sketches) const;
  std::string name_of(const Module* module) const;

 private:
  TrialValues& values_;
  DType dtype_;
  std::unique_ptr<LanguageModel> model_;
  std::vector<std::pair<Tensor, Tensor>> buffers_;  // each with its first values
};

}  // namespace wg::nn::detail
