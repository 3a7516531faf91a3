// The sharded mixed-precision optimizer. One rank is the same code as many.
//
//   optim::Optimizer optimizer(model.parameters(), optim::adamw(), {.weight_decay = 0.1, .clip = 1}, ranks);
//   for (int64_t step = 1; step <= schedule.steps; ++step) {
//     for (int i = 0; i < n; ++i) optimizer.backward(summed_loss(i), 1.0 / tokens_in_step, i == n - 1);
//     optimizer.step(schedule(step));
//   }
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <widegrad/autograd/variable.h>
#include <widegrad/dist/communicator.h>
#include <widegrad/optim/recipe.h>
#include <widegrad/optim/report.h>
#include <widegrad/optim/rule.h>
#include <widegrad/optim/sharding.h>

namespace wg::optim {

class SavedState;
struct StateCopy;

/// Other settings for some of the optimizer's parameters.
struct ParameterGroup {
  std::vector<NamedParameter> parameters;
  double lr_scale = 1;
  std::optional<double> weight_decay;  ///< If given, it applies to every member, whatever its shape.
  std::optional<Rule> rule = {};       ///< In place of the optimizer's own.
};

struct Options {
  Recipe recipe;
  double weight_decay = 0;  ///< For tensors of two or more dimensions.
  double clip = 0;          ///< The most that the global gradient norm may be; 0 for no limit.
  std::vector<ParameterGroup> groups;
  uint64_t seed = 0;         ///< For stochastic rounding.
  bool diagnostics = false;  ///< Measure every update against what the rule intended.
  bool overlap = true;       ///< Communicate during the backward and forward passes. Results are the same.
  int64_t bucket_elements = dist::kDefaultBucketElements;
  int64_t max_skipped_steps = 20;  ///< This many in a row throw Diverged.
  double initial_loss_scale = 65536;
  int64_t loss_scale_interval = 2000;  ///< Clean steps after which a dynamic loss scale doubles.
  Sharding sharding = {};
  bool save_frozen = true;                ///< Whether save() and load() cover frozen parameters.
  std::vector<std::string> unsaved = {};  ///< Frozen parameters that they leave out in any case.
};

/// What a layout needs to know of `parameters` under `recipe`. A tied parameter appears once, by its first
/// name. The rules of `groups` are numbered from 1, in order.
std::vector<dist::ParameterSpec> parameter_specs(const std::vector<NamedParameter>& parameters,
                                                 const Recipe& recipe,
                                                 const std::vector<ParameterGroup>& groups = {});

/// A file that Optimizer::save() wrote.
struct StateFile {
  std::string name;      ///< Within the folder.
  std::string checksum;  ///< As file_checksum() gives it.
};

/// The gradient of each parameter that is not frozen, by name: in fp32, with its shape and on its device.
using Gradients = std::map<std::string, Tensor>;

/// Sees a step's whole gradients, summed over the micro-batches and ranks and without the loss scale, before
/// their norm is taken. It may write to them, and the step goes on with rank 0's. They are valid only during
/// the call.
using GradientHook = std::function<void(const Gradients&)>;

/// Every rank calls the functions marked "collective" at the same point. The gradients' reduction begins in a
/// step's last backward() on some ranks and in step() on others, so issue no other collective between the
/// two.
class Optimizer {
 public:
  /// Moves `parameters` into flat buckets in the recipe's dtypes. The masters get rank 0's values unrounded.
  /// List parameters in the order of the forward pass, and freeze any beforehand. With the recipe fp8, call
  /// nn::use_fp8() before the first step. Collective.
  Optimizer(const std::vector<NamedParameter>& parameters, Rule rule, const Options& options = {},
            std::shared_ptr<dist::Communicator> communicator = {});
  /// The parameters keep their weights, which at stage 3 stay sharded.
  ~Optimizer();
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;

  /// Adds the gradient of weight * loss to the step's, which is a sum over micro-batches and ranks. `last`
  /// marks this rank's last micro-batch, during which buckets are reduced as they complete.
  void backward(const Variable& loss, double weight, bool last);
  /// The same with the weight in an fp32 scalar on the device, where a CUDA graph can see it change.
  void backward(const Variable& loss, const Tensor& weight, bool last);
  /// A step of one micro-batch, averaged over the ranks. A plain loss.backward() gives the same average.
  void backward(const Variable& loss);

  /// Reduces what is not reduced yet, clips, updates, starts gathering the new weights, and forgets the
  /// gradients. A parameter that got no gradient counts as having a zero one. The host does not wait.
  /// Collective, also for a rank that had no micro-batch.
  PendingStep step(double lr);
  /// The same with a hook, which costs an all-gather and a broadcast of the gradients. If one rank has a
  /// hook, all need one.
  PendingStep step(double lr, const GradientHook& hook);

  // step() in three parts, for a CUDA graph: capture the forward and backward passes and enqueue_step(), and
  // call the other two around the capture and around every launch.

  /// Checks the weights, joins the last step's all-gathers and uploads the rate.
  void begin_step(double lr);
  /// The device's work. All of it has rejoined the current stream when this returns.
  void enqueue_step();
  /// Starts reading the report back.
  PendingStep end_step();

  /// Drops the gradients of a step that will not be taken. Collective after a last backward(), and
  /// always from stage 2 on.
  void zero_grad();
  /// Accepts weights that were written or replaced since the last step, which step() and save() otherwise
  /// refuse. Each comes from the lowest rank that changed it; moments stay. Collective.
  void adopt_weights();

  /// Writes this rank's file into `folder`, atomically. Every rank calls it, and none waits for another.
  StateFile save(const std::filesystem::path& folder) const;
  /// Copies what save() would write, for write_state_file(). The memory of an earlier copy is used again.
  void copy_state(StateCopy& copy) const;
  /// Only gives it that memory.
  void reserve_copy(StateCopy& copy) const;
  /// How much that is.
  int64_t saved_bytes() const;
  /// Loads what any number of ranks saved. Other parameters, another recipe or another rule are refused
  /// before anything changes. Collective.
  void load(const std::filesystem::path& folder);
  void load(const SavedState& saved);

  // For inspection. These wait for the device and are collective.

  /// A whole parameter at its best precision, in fp32 on the CPU.
  Tensor precise_weight(std::string_view parameter) const;
  /// One of its moments, likewise.
  Tensor moment(std::string_view parameter, std::string_view name) const;
  /// The last step's quality for each parameter that is not frozen. Needs Options::diagnostics.
  std::vector<ParameterQuality> diagnostics() const;

  const Recipe& recipe() const;
  const dist::Layout& layout() const;
  /// What this rank holds between steps, on the device and on the host.
  StateBytes state_bytes() const;

 private:
  struct Impl;
  Impl& impl() const;

  std::unique_ptr<Impl> impl_;
};

}  // namespace wg::optim
