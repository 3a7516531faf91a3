// Groups of flags that several subcommands have.
#pragma once

#include <widegrad/apps/cli/flags.h>
#include <widegrad/apps/jobs/model_source.h>
#include <widegrad/dist/communicator.h>
#include <widegrad/optim/sharding.h>

namespace wg::cli {

inline constexpr const char* kTokenizerHelp =
    "A folder with tokenizer.json (default: the model's, else bytes)";
inline constexpr const char* kShareGpuHelp = "Let ranks share a GPU, for tests; slow";
inline constexpr int kMaxThreads = 1024;
/// The largest rate or decay that the fp32 update can take.
inline constexpr double kMaxRate = 3.4e38;

/// Applies --threads. The default goes the same way, so that it too is refused if that many cannot start.
void use_threads(std::optional<int> asked);

/// --device, --threads, --ranks and --share-gpu.
struct MachineFlags {
  std::string device = "auto";
  std::optional<int> threads, ranks;
  bool share_gpu = false;

  void declare(Flags& flags, bool with_ranks);
  /// Whether --ranks asks for processes that no launcher has started.
  bool starts_ranks() const;
  /// Runs this command as each of them, and returns the exit status.
  int supervise() const;
  /// Meets the other ranks, if any, and logs the device.
  std::shared_ptr<dist::Communicator> join() const;
  /// How many ranks use this rank's device.
  int ranks_on(Device own) const;
  /// What one rank can have of the device's memory.
  int64_t memory_per_rank(const dist::Communicator& communicator) const;
  /// What is free of that on the rank that has least. Collective.
  int64_t free_memory_per_rank(dist::Communicator& communicator) const;
  /// The threads for work that one rank does while the others wait: every core, unless a number was asked
  /// for.
  int threads_for_one_rank() const;
  /// Selects and logs the device, for a command that always runs alone.
  Device select() const;
};

/// --precision, and the recipe's fields one by one.
struct RecipeFlags {
  std::string precision = "bf16-master";
  std::string params, grads, master, rounding, moments, loss_scaling, products;

  void declare(Flags& flags);
  optim::Recipe recipe() const;
};

/// --optimizer and its hyperparameters.
struct RuleFlags {
  std::string name = "adamw";
  double beta1 = 0.9, beta2 = 0.95;
  std::optional<double> momentum;

  void declare(Flags& flags);
  /// --optimizer alone.
  void declare_name(Flags& flags);
  optim::Rule rule() const;
  /// Another one for the model's hidden matrices, if any.
  std::optional<optim::Rule> matrix_rule() const;
  train::Facts settings() const;
};

/// --recompute, which sets at most one of the two.
void declare_recompute(Flags& flags, bool& blocks, bool& activations);

/// --zero and --offload.
void declare_sharding(Flags& flags, optim::Sharding& sharding);

/// Settles the sequence length, by default the model's context up to 1024. A preset's context grows to hold
/// it, and any other model with a shorter one is refused.
int64_t fit_seq_len(train::ModelSource& model, std::optional<int64_t> asked);

/// Warns when a model with weights is about to read or write text with a tokenizer that cannot be its own.
void warn_of_wrong_tokenizer(const train::ModelSource& model, const train::TokenizerSource& source);

}  // namespace wg::cli
