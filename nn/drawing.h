// What one text and a batch of them share while they are generated. Internal.
#pragma once

#include <widegrad/autograd/modes.h>
#include <widegrad/kernels/tuning.h>
#include <widegrad/nn/generate.h>

namespace wg::nn::detail {

/// Puts the model in the modes for generation, for a scope.
class Drawing {
 public:
  /// Refuses bad options. The arguments outlive it.
  Drawing(LanguageModel& model, const GenerateOptions& options);

  /// The most tokens that the model sees.
  int64_t window() const { return window_; }
  /// The end of `prompt` that fits the window. Refuses one that is empty or not of this model.
  std::span<const int32_t> seen_of(std::span<const int32_t> prompt) const;
  /// The room that a KV cache needs for a prompt of this length.
  int64_t capacity_for(int64_t prompt) const;
  /// For a text that has outgrown the window. Cached keys are bound to their positions, so it needs a new
  /// pass, and dropping half at once pays for one only now and then.
  void shorten(std::vector<int32_t>& seen) const;
  /// Token `number` of the text with this seed, or none if the text ends there.
  std::optional<int32_t> draw(std::span<const float> logits, uint64_t seed, int64_t number) const;

 private:
  const GenerateOptions& options_;
  int64_t vocab_size_, window_, choices_;
  NoGrad no_grad_;
  EvalScope eval_;
  // A loss function may generate, and what the layers report meanwhile is no part of its step.
  wg::detail::ReportScope unheard_{{.muted = true}};
  kernels::detail::FleetingShapes every_pass_has_a_new_length_;
};

}  // namespace wg::nn::detail
