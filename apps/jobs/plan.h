// The memory that training a model takes on each rank, worked out without allocating any of it.
#pragma once

#include <string>

#include <widegrad/nn/architecture.h>
#include <widegrad/nn/lora.h>
#include <widegrad/optim/sharding.h>

namespace wg::train {

struct PlanRequest {
  nn::ModelSpec model;
  optim::Recipe recipe;
  int ranks = 1;
  int moments = 2;  ///< Of the update rule: AdamW has two.
  int64_t micro_batch = 1;
  int64_t seq_len = 1;
  Device device;  ///< Only its kind matters, so the GPU need not exist.
  bool recompute = false;
  std::optional<nn::LoraConfig> lora = {};
  optim::Sharding sharding = {};
  std::optional<optim::Rule> matrix_rule = {};  ///< For the model's hidden_matrices().
  bool recompute_activations = false;
};

struct MemoryPlan {
  PlanRequest request;
  int64_t parameters = 0;
  optim::StateBytes state;  ///< On the device. Exact.
  int64_t activations = 0;  ///< Their peak, with the model's buffers.
  int64_t trained = 0;      ///< Of the parameters, those that are not frozen.
  int64_t buffers = 0;      ///< As in optim::Footprint.
  int64_t workspace = 0;    ///< cuBLASLt's. Attention's is among the activations.
  int64_t host = 0;         ///< The pinned memory of offloaded state.

  /// The peak on the device.
  int64_t total() const { return state.total() + activations + buffers + workspace; }
};

MemoryPlan plan_memory(const PlanRequest& request);

/// A table for a terminal.
std::string to_string(const MemoryPlan& plan);
std::string to_json(const MemoryPlan& plan);
/// The same, with whether it fits in `memory` and flags_that_fit().
std::string to_string(const MemoryPlan& plan, int64_t memory);
std::string to_json(const MemoryPlan& plan, int64_t memory);

/// The flags that make a plan fit in `memory` at the least cost in speed, and leave its results as they are.
/// Empty if it fits already, and none if no such flags do.
std::optional<std::string> flags_that_fit(const MemoryPlan& plan, int64_t memory);

/// The table, followed by the flags that would need less, each with the total that it gives.
std::string memory_advice(const MemoryPlan& plan);
/// The same, ending with flags_that_fit() if there are any.
std::string memory_advice(const MemoryPlan& plan, int64_t memory);

/// Refuses a plan that needs more than `memory`, with memory_advice().
void require_fits(const MemoryPlan& plan, int64_t memory);

/// The micro-batch for a rank with `examples` per step: even parts that are large enough to run at full
/// speed, and leave room to spare in `memory`.
int64_t choose_micro_batch(PlanRequest request, int64_t examples, int64_t memory);

}  // namespace wg::train
