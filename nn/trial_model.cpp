#include <algorithm>
#include <cmath>

#include <widegrad/autograd/modes.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/kernels/random.h>
#include <widegrad/nn/trial_model.h>

namespace wg::nn::detail {

std::string name_with(Numbers kept, const std::string& name) {
  constexpr const char* kDigits = "0123456789";
  std::string result = name;
  bool is_first = true;
  for (size_t at = result.find_first_of(kDigits); at != result.npos; at = result.find_first_of(kDigits, at)) {
    const size_t end = std::min(result.find_first_not_of(kDigits, at), result.size());
    const bool is_word = (at == 0 || result[at - 1] == '.') && (end == result.size() || result[end] == '.');
    // Within a block, "w1" and "w2" are two layers and not two of a kind.
    const bool goes = is_first ? kept == Numbers::inner : kept == Numbers::outer && is_word;
    if (goes) result.replace(at, end - at, 1, '#');
    at = goes ? at + 1 : end;
    is_first = false;
  }
  return result;
}

Tensor TrialValues::of(const std::string& name, const Shape& shape, DType dtype) {
  const std::string key = fmt::format("{} {}", name_with(Numbers::inner, name), shape);
  Tensor& values = tensors_[key];
  if (values.defined() && values.dtype() == dtype) return values;
  values = Tensor::empty(shape, dtype, device_);
  const RandomKey random = RandomKey(0).fork(key);
  if (shape.rank() < 2) {
    kernels::fill_uniform(values, random, 0.3F, 0.9F);
  } else {
    kernels::fill_normal(values, random, 0, 1 / std::sqrt(float(std::max<int64_t>(shape[-1], 1))));
  }
  return values;
}

Trace Trace::part(int64_t first_row, int64_t rows, int64_t first_token, int64_t tokens) const {
  const Shape& hidden = streams.back().shape();
  Trace result = *this;
  for (Tensor& x : result.streams) {
    // A block's stream may be laid out in a way of its own.
    const bool by_token = x.rank() >= 2 && x.size(0) == hidden[0] && x.size(1) == hidden[1];
    x = by_token ? x.slice(0, first_row, first_row + rows).slice(1, first_token, first_token + tokens)
                 : Tensor();
  }
  return result;
}

TrialModel::TrialModel(const std::function<std::unique_ptr<LanguageModel>()>& build, TrialValues& values,
                       DType dtype)
    : values_(values), dtype_(dtype) {
  const BuildScope unset({.dtype = dtype, .device = values.device(), .initialize = false, .lazy = true});
  model_ = build();
  for (const NamedParameter& each : model_->parameters()) randomize(each);
  model_->to(values.device());
  for (const BufferKind kind : {BufferKind::saved, BufferKind::unsaved}) {
    for (const NamedBuffer& buffer : model_->buffers(kind))
      buffers_.emplace_back(buffer.value, kernels::clone(buffer.value));
  }
}

void TrialModel::randomize(const NamedParameter& parameter) const {
  parameter.variable.set_value(values_.of(parameter.name, parameter.variable.shape(), dtype_));
}

int64_t TrialModel::length() const { return std::min<int64_t>(model_->context_length(), 16); }

Tensor TrialModel::tokens(int64_t rows, uint64_t seed, int64_t ids) const {
  const RandomKey places = RandomKey(seed).fork("places"), choices = RandomKey(seed).fork("ids");
  std::vector<int32_t> tokens(rows * length());
  for (size_t i = 0; i < tokens.size(); ++i)
    tokens[i] =
        static_cast<int32_t>(choices.bits(places.bits(i).word[0] % ids).word[0] % model_->vocab_size());
  return Tensor::from_vector(tokens, {rows, length()}, DType::int32, values_.device());
}

void TrialModel::reset() const {
  model_->clear_step_sums();
  for (const auto& [buffer, first] : buffers_) {
    if (buffer.is_contiguous()) buffer.copy_from(first);
  }
}

Trace TrialModel::trace(const Tensor& tokens, KvCache* cache, const Documents& documents) const {
  const NoGrad no_grad;
  reset();
  Trace trace;
  model_->set_observer([&](const Module& block, const Tensor& stream) {
    trace.blocks.push_back(&block);
    trace.streams.push_back(stream);
  });
  const wg::detail::ScopeExit unobserved([&] { model_->set_observer({}); });
  const bool replays = cache != nullptr && cache->replays();
  const Tensor hidden = model_->hidden(tokens, cache, documents).value();
  const auto first_pass = replays ? std::ssize(trace.blocks) / 2 : 0;
  trace.blocks.erase(trace.blocks.begin(), trace.blocks.begin() + first_pass);
  trace.streams.erase(trace.streams.begin(), trace.streams.begin() + first_pass);
  trace.streams.push_back(hidden);
  return trace;
}

void TrialModel::backward(const Variable& loss, Sketches& sketches) const {
  std::vector<HookHandle> hooks;
  const wg::detail::ScopeExit unhook([&] { std::ranges::for_each(hooks, &HookHandle::remove); });
  for (const NamedParameter& each : model_->parameters()) {
    hooks.push_back(each.variable.on_grad([this, each, &sketches](const Tensor& gradient) {
      const Tensor rows = gradient.view({-1, gradient.rank() > 0 ? gradient.size(-1) : 1});
      const Tensor mix = values_.of("sketch", {1, rows.size(0)});
      const std::vector<double> sums = kernels::matmul(mix, rows).to_vector<double>();
      Sketch& sketch = sketches[each.name];
      sketch.sums.resize(sums.size());
      std::ranges::transform(sketch.sums, sums, sketch.sums.begin(), std::plus());
      if (dtype_ == DType::bf16 && !sketch.is_wide) {
        const Variable lost = rows - Variable(kernels::cast(rows, DType::bf16));
        sketch.is_wide = std::ranges::any_of(kernels::matmul(mix, lost.value()).to_vector(), std::identity());
      }
      each.variable.zero_grad();
    }));
  }
  if (loss.requires_grad()) loss.backward();
}

std::string TrialModel::name_of(const Module* module) const {
  for (const auto& [name, candidate] : model_->modules()) {
    if (candidate == module) return name;
  }
  return "";
}

}  // namespace wg::nn::detail
