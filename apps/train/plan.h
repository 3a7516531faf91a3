// The memory that training a model takes on each rank, worked out without allocating any of it.
#pragma once

#include <string>

#include <widegrad/nn/architecture.h>
#include <widegrad/nn/lora.h>
#include <widegrad/optim/recipe.h>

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
};

struct MemoryPlan {
  PlanRequest request;
  int64_t parameters = 0;
  optim::StateBytes state;  ///< Exact.
  int64_t activations = 0;  ///< Their peak, with the model's buffers.
  int64_t trained = 0;      ///< Of the parameters, those that are not frozen.

  int64_t total() const { return state.total() + activations; }
};

MemoryPlan plan_memory(const PlanRequest& request);

/// A table for a terminal.
std::string to_string(const MemoryPlan& plan);
std::string to_json(const MemoryPlan& plan);

/// The table, followed by the flags that would need less, each with the total that it gives.
std::string memory_advice(const MemoryPlan& plan);

/// Refuses a plan that needs more than `memory`, with memory_advice().
void require_fits(const MemoryPlan& plan, int64_t memory);

/// The micro-batch for a rank with `examples` per step: even parts that are large enough to run at full
/// speed, and leave room to spare in `memory`.
int64_t choose_micro_batch(PlanRequest request, int64_t examples, int64_t memory);

}  // namespace wg::train
