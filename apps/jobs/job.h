// Job: what `widegrad train`, `eval`, `export`, `plan`, `verify`, `sample` and `chat` do, for a program. The
// command only fills one in from its flags, so a field has the meaning and the default of the flag of its
// name. A run remembers them: on a resume, a field that is left out keeps the run's value.
//
//   const train::Job job{.model = "SmolLM2-135M-Instruct/", .data = {"chats.jsonl"}, .out = "run"};
//   job.train();
//   std::cout << job.chat().answer("Who are you?").text;
#pragma once

#include <variant>

#include <widegrad/apps/data/packing.h>
#include <widegrad/apps/data/read_options.h>
#include <widegrad/apps/jobs/groups.h>
#include <widegrad/apps/jobs/machine.h>
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/apps/train/objective.h>
#include <widegrad/apps/train/options.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/generate.h>
#include <widegrad/nn/verify.h>

namespace wg::train {

using Paths = std::vector<std::filesystem::path>;

/// A preset, a Hugging Face folder, ORG/NAME in the hub's cache, a run or a checkpoint, by name. Or a config,
/// for random weights.
using ModelChoice = std::variant<std::string, nn::ModelSpec>;

/// Job::companions, built.
using Companions = std::vector<nn::LanguageModel*>;

/// A rank makes a new adapter. For a model that has one, what is given has to agree with it.
struct LoraChoice {
  std::optional<int64_t> rank = {};
  std::optional<double> alpha = {};  ///< By default twice the rank.
  std::optional<float> dropout = {};
  std::vector<std::string> targets = {};  ///< PEFT's names. By default every projection.
  bool embeddings = false;                ///< Trains the token embedding and the head in full.
};

/// What the backward pass runs again, in the order of the time that it takes.
enum class Recompute { none, activations, blocks };

/// --objective
enum class ObjectiveKind { lm, dpo };

struct TrainResult {
  std::filesystem::path folder;  ///< What the run is called now.
  int64_t step = 0, steps = 0;   ///< It is finished once these are equal.
  bool trained = false;          ///< False if there was nothing left to do.
  std::optional<StepMetrics> last = {};
  std::optional<BestCheckpoint> better = {};  ///< The best checkpoint, if the last validation was worse.
  std::string blow_up = {};                   ///< As Trainer::blow_up().
  bool first_rank = true;                     ///< Of several ranks, the one that should print this.

  /// Throws if the loss has blown up, or the last validation loss is not finite.
  void require_sound() const;
};

struct Score {
  struct Choices {
    int64_t questions = 0;
    double accuracy = 0, accuracy_norm = 0;
  };
  struct Matches {
    int64_t answers = 0;
    double exact_match = 0;  ///< The share that equal the record's, but for reasoning and outer white space.
  };

  double loss = 0;  ///< The mean over `targets`, or over the count of the job's own objective.
  int64_t targets = 0;
  int64_t tokens_left_out = 0;          ///< After the last whole window, or cut from long records.
  std::optional<Choices> choices = {};  ///< For multiple-choice questions.
  NamedValues named = {};
  bool first_rank = true;               ///< All ranks get the same score, and this one should print it.
  std::optional<int64_t> pairs = {};    ///< For DPO, whose loss is their mean.
  std::optional<Matches> matches = {};  ///< If answers were drawn.
};

struct EvaluateChoice {
  bool generate = false;  ///< Also draws each record's last answer greedily, for Score::matches.
  /// Of an answer. By default 256, or more if the records have longer ones.
  std::optional<int64_t> max_tokens = {};
};

struct ExportChoice {
  DType dtype = DType::fp32;
  bool overwrite = false;     ///< Also replaces the export of another run.
  bool adapter_only = false;  ///< Writes a LoRA adapter as PEFT's files, and not merged into its base.
};

struct Sample {
  std::string text;  ///< What follows the prompt.
  std::vector<int32_t> ids;
};

/// The answer to one record.
struct Reply {
  std::string prompt;  ///< As the model saw it.
  std::string text;
  std::vector<int32_t> ids;
  bool stopped = false;                      ///< Otherwise it ran out of tokens.
  std::optional<std::string> expected = {};  ///< The record's own answer.
};

struct ChatOptions {
  std::optional<std::string> system = {};  ///< By default the chat format's, if it has one.
  int64_t max_tokens = 1024;               ///< Of one answer.
  double temperature = 0.7;
  // As in nn::GenerateOptions.
  int64_t top_k = 0;
  double top_p = 1;
  uint64_t seed = 0;
  bool use_cache = true;
};

/// Gets text piece by piece, as it is generated.
using ShowText = std::function<void(std::string_view)>;

class Chat;
struct MemoryPlan;

/// Under a launcher, every rank calls train() and evaluate(). The rest are for one process.
struct Job {
  Setting<ModelChoice> model = Default<ModelChoice>{"tiny"};
  Paths data = {};
  std::filesystem::path out = {};  ///< The run's folder. If it holds a run, that run resumes.
  LoraChoice lora = {};
  /// A checkpoint, or a run for its newest. A new run goes on from there, with its state and its settings.
  std::filesystem::path from = {};

  // The model.
  std::optional<std::filesystem::path> adapter = {}, base = {}, tokenizer = {};
  std::string chat_format = {};
  std::optional<int64_t> vocab_size = {};
  Json::Members set = {};  ///< Other values for keys of its config, such as {{"layers", 6}}.
  Setting<float> dropout = Default{0.0F};
  bool best = false;  ///< For a trained run, takes the checkpoint with the lowest validation loss.

  // The data.
  Paths val = {};
  std::vector<double> mix = {};
  data::ReadOptions reading = {};
  Setting<data::Packing> packing = Default{data::Packing::by_kind};
  std::optional<int64_t> seq_len = {};
  /// Data of your own, in place of `data` and `val`. Its inputs are tokens.
  std::shared_ptr<const data::Dataset> dataset = {}, val_dataset = {};

  // The objective.
  /// Trained models that stay frozen, for `objective` to run. A model without weights takes the first one's
  /// tokenizer.
  std::vector<ModelChoice> companions = {};
  /// In place of token_loss(). To plan memory it is first called and run under ShapesOnly, on models of its
  /// own.
  std::function<Objective(nn::LanguageModel& model, const Companions& companions)> objective = {};
  /// --objective, for a job without one of its own. By default dpo for records with a chosen and a rejected
  /// answer.
  std::optional<ObjectiveKind> objective_kind = {};
  std::optional<double> dpo_beta = {};  ///< By default 0.1.

  // The steps.
  std::optional<int64_t> steps =
      {};  ///< By default 1,000, or from trained weights three epochs if that is less.
  std::optional<double> epochs = {};  ///< In place of `steps`.
  Setting<int64_t> batch =
      Default<int64_t>{16};                 ///< Without `steps`, a small set gets less, and shorter rows.
  std::optional<int64_t> micro_batch = {};  ///< By default what fits.
  Setting<uint64_t> seed = Default<uint64_t>{0};
  /// By default 3e-4 with LoRA, 5e-5 from trained weights, and otherwise 0.4 / width, up to 0.003. DPO takes
  /// a tenth.
  std::optional<double> lr = {};
  Setting<optim::ScheduleKind> schedule = Default{optim::ScheduleKind::cosine};
  std::optional<int64_t> warmup = {};  ///< By default a twentieth of the steps, up to 1,000.
  Setting<double> final_lr_fraction = Default{0.1}, decay_fraction = Default{0.2};
  Setting<double> weight_decay = Default{0.1}, clip = Default{1.0};
  Setting<OptimizerKind> optimizer = Default{OptimizerKind::adamw};
  Setting<double> beta1 = Default{0.9}, beta2 = Default{0.95};
  std::optional<double> momentum = {};  ///< By default 0.9 for SGD, and 0.95 for Muon.
  /// By default bf16-master in training, a run's own in evaluate(), and otherwise fp32.
  std::optional<optim::Recipe> precision = {};
  std::vector<Group> groups = {};  ///< --group

  // Speed and memory.
  Machine machine = {};
  Setting<int> zero = Default{1};
  Setting<bool> offload = Default{false};
  Setting<Recompute> recompute = Default{Recompute::none};
  Setting<bool> deterministic = Default{false}, cuda_graph = Default{false}, autotune = Default{false};

  // Checkpoints, validation and logs.
  Setting<int64_t> save_every = Default<int64_t>{250}, keep = Default<int64_t>{2};
  std::optional<int64_t> stop_after = {};  ///< For this call alone, as `profile` and `detect_anomalies` are.
  Setting<int64_t> val_every = Default<int64_t>{250};  ///< A small set is validated in every epoch.
  std::optional<int64_t> val_tokens = {};  ///< 0 for no cap. By default 2^20, or 20 batches if that is more.
  Setting<int64_t> log_every = Default<int64_t>{0};
  Setting<bool> tensorboard = Default{false}, diagnostics = Default{false};
  bool profile = false, detect_anomalies = false;
  std::optional<double> peak_tflops = {};
  // As in Options.
  std::function<void(const StepMetrics&)> on_step = {};
  std::function<void(int64_t step, const optim::Gradients&)> on_gradients = {};

  optim::Sharding sharding() const { return {zero, offload}; }
  /// A copy that has its run's values for the fields that are left out.
  Job recalled() const;

  /// Trains until the last step, `stop_after` or a signal. Training gives more control.
  TrainResult train() const;
  /// What train() takes on each rank, at a micro-batch of 1 unless one is given. It reads no data, and the
  /// GPU and the ranks need not exist.
  MemoryPlan plan() const;
  /// nn::verify() of the model's config. It reads no weights.
  nn::Verification verify() const;

  // These take the newest or the `best` checkpoint of `out` or, for a job without one, `model`.

  /// The loss on text, records or token files, or the accuracy on multiple-choice questions.
  Score evaluate(const Paths& paths, const EvaluateChoice& choice = {}) const;
  Score evaluate(const data::Dataset& examples) const;
  /// Writes a Hugging Face folder, and returns the step of the checkpoint, if it is one.
  std::optional<int64_t> export_to(const std::filesystem::path& folder,
                                   const ExportChoice& choice = {}) const;
  Sample sample(const std::string& prompt, const nn::GenerateOptions& options = {},
                const ShowText& show = {}) const;
  /// Answers the prompt or the chat of each record alone, and calls `take` in their order. It draws for
  /// `batch` records at once, by default 64.
  void answer(const Paths& paths, const nn::GenerateOptions& options,
              const std::function<void(const Reply&)>& take) const;
  Chat chat(const ChatOptions& options = {}) const;
};

}  // namespace wg::train
