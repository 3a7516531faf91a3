// Per-thread switches that change what ops do: no-grad, anomaly detection, and the source of randomness.
#pragma once

#include <cstdint>
#include <vector>

#include <widegrad/core/random.h>
#include <widegrad/core/tensor.h>

namespace wg {

/// Where dropout is in its random sequence. A mask is a function of these fields and the element's place, so
/// it does not depend on how a batch is split over ranks and micro-batches.
struct RandomState {
  uint64_t seed = 0;
  int64_t step = 0;
  int64_t first_row = 0;  ///< Index in the global batch of row 0 of this micro-batch.
  Tensor step_offset;     ///< Optional int64 device scalar added to `step`; a captured graph advances by it.
  uint64_t draws = 0;     ///< Keys handed out so far.
  bool by_rank = false;   ///< Each rank draws masks of its own. So it is outside any RandomScope.
};

class Variable;

namespace detail {
class MetricSums;
class VariableSet;

/// Where a forward pass sends what its layers report beside their results.
struct Reports {
  MetricSums* metrics = nullptr;
  Variable* auxiliary_loss = nullptr;  ///< The sum of the terms so far.
  const Tensor* targets = nullptr;     ///< Those of the loss that the sum goes into.
  /// The parameters of the model that they are wanted from; null for any.
  const VariableSet* subject = nullptr;
  bool muted = false;  ///< They are dropped on purpose.
};

struct Modes {
  bool grad = true;
  bool anomaly = false;
  RandomState random = {.by_rank = true};
  std::vector<WriteWatch>* reads = nullptr;  ///< Inside recompute(), the inputs of every op so far.
  Reports reports;
  bool recompute_activations = false;
};
Modes& modes();

/// Says which of several ranks this process is, for RandomState::by_rank.
void set_random_rank(int rank);
/// next_random_key(), for a dropout mask.
RandomKey next_mask_key();

/// Sets one field of modes() for a scope.
template <class T, T Modes::*Field>
class [[nodiscard]] ModeScope : Scoped {
 public:
  explicit ModeScope(T value) : previous_(std::move(modes().*Field)) { modes().*Field = std::move(value); }
  ~ModeScope() { modes().*Field = std::move(previous_); }

 private:
  T previous_;
};

using ReportScope = ModeScope<Reports, &Modes::reports>;
}  // namespace detail

inline bool grad_enabled() { return detail::modes().grad; }

/// Turns recording on or off for a scope.
using GradScope = detail::ModeScope<bool, &detail::Modes::grad>;

/// Inside this scope ops record nothing, and their results are constants.
struct NoGrad : GradScope {
  NoGrad() : GradScope(false) {}
};

/// Inside this scope the first op whose result or gradient holds a NaN or an infinity throws an Error that
/// names it. Every op waits for the device, so it is slow.
struct DetectAnomalies : detail::ModeScope<bool, &detail::Modes::anomaly> {
  explicit DetectAnomalies(bool on = true) : ModeScope(on) {}
};

/// Sets the random state for a scope: one forward pass, usually.
using RandomScope = detail::ModeScope<RandomState, &detail::Modes::random>;

/// Restarts this thread's random sequence, which initialises layers and, outside a RandomScope, feeds
/// dropout. With one seed all ranks get the same weights, and each its own masks.
void manual_seed(uint64_t seed);

/// The next key of this thread's random sequence.
RandomKey next_random_key();

/// Normal and uniform values from this thread's random sequence. Every step and micro-batch gets its own, so
/// unlike dropout's masks they depend on how a batch is split.
Tensor randn(const Shape& shape, DType dtype = DType::fp32, Device device = {}, float stddev = 1);
Tensor rand(const Shape& shape, DType dtype = DType::fp32, Device device = {});

}  // namespace wg
