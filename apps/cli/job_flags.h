// The groups of flags that subcommands share. They fill in a job, whose defaults are the flags' too.
#pragma once

#include <widegrad/apps/cli/flags.h>
#include <widegrad/apps/jobs/job.h>

namespace wg::cli {

inline constexpr const char* kShareGpuHelp = "Let ranks share a GPU, for tests; slow";
/// The largest rate or decay that the fp32 update can take.
inline constexpr double kMaxRate = 3.4e38;

class JobFlags {
 public:
  explicit JobFlags(Flags& flags) : flags_(flags) {}

  /// --model and --set, for a command that starts from any.
  void add_model(bool required = false);
  /// --model with --best, --adapter and --base, for a command that runs a trained one.
  void add_trained_model();
  void add_best();
  void add_set();
  /// --adapter and --base.
  void add_adapter();
  /// --lora-rank and its companions, with those two.
  void add_lora();
  void add_tokenizer();
  void add_chat_format();
  /// --format, the field flags, --chat-format, --ignore-keys and --skip-bad-records.
  void add_reading();
  /// Those, and --packing.
  void add_packing();
  /// Those, after --data and --mix.
  void add_data(bool required = true);
  /// --objective and --dpo-beta.
  void add_objective();
  void add_seq_len(
      const std::string& help = "Tokens per sequence (default: the model's context, up to 1024)");
  /// --precision, the recipe's fields one by one, and --group.
  void add_recipe();
  void add_groups();
  /// --precision alone, for the weights of a model that is only run.
  void add_weights_precision(const std::string& otherwise);
  void add_optimizer();
  /// --zero, --offload and --recompute.
  void add_memory();
  /// --device and --threads.
  void add_device();
  /// Those, --ranks and --share-gpu.
  void add_ranks();
  /// The flags of a command that generates. `options` starts with their defaults.
  void add_generation(nn::GenerateOptions& options);

  /// As Flags::parse(), and then `job` is complete.
  void parse(const std::vector<std::string_view>& examples);

  train::Job job;

 private:
  std::optional<optim::Recipe> recipe() const;

  Flags& flags_;
  std::optional<std::string> precision_;
  std::string params_, grads_, master_, rounding_, moments_, loss_scaling_, products_, residual_;
  nn::GenerateOptions* generation_ = nullptr;
  bool no_cache_ = false;
};

/// The value of --memory: a number of bytes, or one with a unit such as MiB or GB.
int64_t parse_memory(const std::string& text);

/// Runs this command as each of the machine's ranks, and returns the exit status.
int supervise(const train::Machine& machine);

}  // namespace wg::cli
