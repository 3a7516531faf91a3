// The kernels of an optimizer step: the gradient norm, the decision to clip or skip, and the update itself.
// Everything that changes from step to step is in device memory, so the host never waits and a CUDA graph can
// replay a step.
#pragma once

#include <array>
#include <cmath>

#include <widegrad/core/random.h>
#include <widegrad/kernels/backend.h>
#include <widegrad/kernels/master.h>
#include <widegrad/kernels/moment_codes.h>

namespace wg::kernels {

inline constexpr int kMaxMoments = 4;
inline constexpr int64_t kChunkElements = 8192;

/// A run of one parameter's elements in a shard: the work of one CUDA block. Both offsets are multiples of
/// kMomentGroup, and the shard has room for `count` rounded up to one.
struct Chunk {
  int64_t offset;  ///< In the shard.
  int64_t first;   ///< In the parameter.
  RandomKey key;   ///< The parameter's, for stochastic rounding.
  int64_t count;   ///< At most kChunkElements.
  float lr_scale;
  float weight_decay;

  /// element_noise() of the first element, for a moment's number or, with kMaxMoments, for the weight.
  WG_HOST_DEVICE uint32_t noise(int64_t step, int array) const {
    // Rounding straight to bf16 uses the blocks from 0 up.
    return element_noise(key.bits(-1 - array, step).word[0], static_cast<uint32_t>(first));
  }
};

/// What a run remembers between steps, and the verdict on the current one.
struct Control {
  int64_t steps = 0;           ///< Updates applied, this one included.
  int64_t skipped_steps = 0;   ///< Steps dropped for a non-finite gradient.
  int64_t skipped_in_row = 0;  ///< Positive when this step is dropped.
  int64_t steps_at_scale = 0;  ///< Updates since the loss scale last changed.
  double grad_norm = 0;        ///< Without the loss scale, before clipping.
  float loss_scale = 1;        ///< The one that this step's gradients carry.
  float grad_factor = 1;       ///< Unscales and clips them.
};

/// The settings behind the verdict.
struct StepPolicy {
  double max_norm = 0;          ///< 0 for no clipping.
  int64_t growth_interval = 0;  ///< Updates after which the loss scale doubles; 0 keeps it fixed.

  /// Moves `control` and `loss_scale` on by a step whose scaled gradients have this sum of squares.
  WG_HOST_DEVICE void decide(Control& control, float& loss_scale, double squares) const {
    const double norm = std::sqrt(squares) / loss_scale;
    const bool finite = norm < INFINITY;
    control.grad_norm = norm;
    control.loss_scale = loss_scale;
    control.grad_factor =
        static_cast<float>((max_norm > 0 && norm > max_norm ? max_norm / norm : 1) / loss_scale);
    control.steps += finite ? 1 : 0;
    control.skipped_steps += finite ? 0 : 1;
    control.skipped_in_row = finite ? 0 : control.skipped_in_row + 1;
    if (growth_interval > 0 && (!finite || ++control.steps_at_scale >= growth_interval)) {
      loss_scale = finite ? fminf(loss_scale * 2, kMaxLossScale) : fmaxf(loss_scale / 2, kMinLossScale);
      control.steps_at_scale = 0;
    }
  }

  static constexpr float kMinLossScale = 0x1p-16F, kMaxLossScale = 0x1p40F;
};

/// What an update rule knows about the step. It is the same for all elements of a parameter.
struct RuleStep {
  int64_t number;  ///< From 1; skipped steps do not count.
  float lr;
  float weight_decay;
};

/// Sums that compare the changes a rule asked for with those that rounding left.
template <class T>
struct Tally {
  T updates = 0;   ///< Elements that the rule meant to change.
  T lost = 0;      ///< Those of them whose precise value stayed as it was.
  T intended = 0;  ///< The sum of intended * intended.
  T applied = 0;   ///< The sum of applied * intended.

  WG_HOST_DEVICE void add(T intended_change, T applied_change) {
    updates += intended_change != 0 ? 1 : 0;
    lost += intended_change != 0 && applied_change == 0 ? 1 : 0;
    intended += intended_change * intended_change;
    applied += applied_change * intended_change;
  }
};
inline constexpr int64_t kTallyFields = 4;

/// The operands of an update: one rank's shard of one bucket, as flat tensors of one length.
struct Update {
  Tensor weights, grads;
  Tensor master;  ///< Undefined for Master::none.
  std::array<Tensor, kMaxMoments> moments;
  Master format = Master::none;
  Rounding rounding = Rounding::nearest;
  Tensor chunks;   ///< uint8 [chunks, sizeof(Chunk)], not empty.
  Tensor control;  ///< uint8 [sizeof(Control)].
  Tensor lr;       ///< An fp32 scalar.
  /// Optional fp32 [chunks, kTallyFields]. A step measures one chunk in `tally_stride`, taking turns, and
  /// writes zeros for the others.
  Tensor tallies;
  int64_t tally_stride = 1;
  bool clipped = false;  ///< `grads` need no Control::grad_factor, being what a matrix rule made of them.
  std::array<Tensor, kMaxMoments> scales = {};  ///< For int8 moments: bf16, one for each group.
};

/// squares[i] = the sum of the squares of chunk i of `grads`, in fp32.
void square_chunks(const Tensor& squares, const Tensor& grads, const Tensor& chunks);
/// The fp64 totals[j] = the sum over i of the fp32 rows[i, j], in a fixed order. There may be no rows.
void total_rows(const Tensor& totals, const Tensor& rows);
/// StepPolicy::decide() on the device. `loss_scale` is an fp32 scalar and `squares` an fp64 one.
void decide_step(const StepPolicy& policy, const Tensor& control, const Tensor& loss_scale,
                 const Tensor& squares);

/// Lets a rule do its per-step arithmetic, if it has any, once for a chunk.
template <class Rule>
WG_HOST_DEVICE void prepare_rule(Rule& rule, const RuleStep& step) {
  if constexpr (requires { rule.prepare(step); }) rule.prepare(step);
}

/// The 16 bits of `bits` that belong to element `i` of a group of 8.
WG_HOST_DEVICE inline uint32_t rounding_noise(const RandomBits& bits, int i) {
  return bits.word[i / 2] >> (i % 2 * 16) & 0xffffU;
}

// The update is a template on the rule: see cpu/update.h and cuda/update.cuh.
WG_BACKENDS(void square_chunks(const Tensor& squares, const Tensor& grads, const Tensor& chunks))
WG_BACKENDS(void total_rows(const Tensor& totals, const Tensor& rows))
WG_BACKENDS(void decide_step(const StepPolicy& policy, const Tensor& control, const Tensor& loss_scale,
                             const Tensor& squares))

}  // namespace wg::kernels
