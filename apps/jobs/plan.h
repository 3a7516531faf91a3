// The memory that a job's training takes on each rank, worked out without allocating any of it.
#pragma once

#include <widegrad/apps/jobs/rules.h>
#include <widegrad/nn/lora.h>

namespace wg::train {

/// What plain attention costs where cuDNN has no backward pass for a model's heads. All zero if every card
/// has.
struct AttentionFallback {
  int64_t head_dim = 0;
  int64_t bytes = 0;            ///< Its scratch memory, which a plan's activations allow for.
  double added_arithmetic = 0;  ///< As a share of a step's.
};

struct MemoryPlan {
  Job job;  ///< What it is for, with its models as configs and its `seq_len` settled.
  std::optional<nn::LoraConfig> lora = {};
  Device device = {};  ///< Only its kind matters, so the GPU need not exist.

  int64_t parameters = 0;
  int64_t trained = 0;               ///< Of those, the ones that are not frozen.
  int64_t companion_parameters = 0;  ///< Beside those.
  optim::StateBytes state = {};      ///< On the device, with the companions' weights. Exact.
  int64_t activations = 0;           ///< Their peak, with the model's buffers.
  int64_t buffers = 0;               ///< As in optim::Footprint.
  int64_t workspace = 0;             ///< cuBLASLt's. Attention's is among the activations.
  int64_t host = 0;                  ///< The pinned memory of offloaded state.
  int64_t saving =
      0;  ///< The host's copy of what a checkpoint holds. Without room for it, a run waits for its saves.
  AttentionFallback fallback = {};
  bool may_take_gpu = false;  ///< No device was asked for, so advice may name a GPU.
  std::vector<GroupSize> groups = {};

  /// The peak on the device.
  int64_t total() const { return state.total() + activations + buffers + workspace; }

  int ranks() const { return job.machine.ranks.value_or(1); }
  int64_t micro_batch() const { return job.micro_batch.value_or(1); }
  int64_t seq_len() const { return job.seq_len.value_or(1); }
  optim::Recipe recipe() const { return job.precision.value_or(optim::Recipe()); }
};

/// A table for a terminal.
std::string to_string(const MemoryPlan& plan);
std::string to_json(const MemoryPlan& plan);
/// The same, with whether it fits in `memory` and flags_that_fit().
std::string to_string(const MemoryPlan& plan, int64_t memory);
std::string to_json(const MemoryPlan& plan, int64_t memory);

/// The flags that make a plan fit in `memory` at the least cost in speed, and train the same parameters. They
/// change the recipe only to bf16-lean, if the job names none and that avoids offloading. Empty if it fits
/// already, and none if no such flags do.
std::optional<std::string> flags_that_fit(const MemoryPlan& plan, int64_t memory);

/// The table, the flags that would need less with the total that each gives, and the ways to make it fit.
std::string memory_advice(const MemoryPlan& plan, int64_t memory);

// The rest is internal.

struct OpenJob;

/// A plan whose figures are still to be measured.
MemoryPlan outline_plan(const OpenJob& open, Device device, int ranks);
/// The plan with the figures that follow from its job, its adapter and its device.
MemoryPlan measured(MemoryPlan plan);
/// The same but for the activations, which take longest to find.
MemoryPlan measured_state(MemoryPlan plan);
int64_t measure_activations(const MemoryPlan& plan);

/// What one micro-batch's forward and backward pass take, found by running them under ShapesOnly.
struct PassCost {
  /// The most memory held at once, by that or by a pass in evaluation mode, beyond parameters and their
  /// gradients. Of what kernels take for themselves it has only an estimate for attention on a GPU, which
  /// follows set_deterministic().
  int64_t activation_bytes = 0;
  int64_t kept_bytes = 0;      ///< The part of that which outlasts a pass, such as weights in fp8.
  double flops_per_token = 0;  ///< Of matrix products and attention, without what a mask hides.
  bool draws_random_numbers = false;
  AttentionFallback fallback = {};
};
PassCost measure_pass(const MemoryPlan& plan);

/// The micro-batch for a rank with `examples` per step: even parts that are large enough to run at full
/// speed, and leave room to spare in `memory`.
int64_t choose_micro_batch(MemoryPlan plan, int64_t examples, int64_t memory);

}  // namespace wg::train
