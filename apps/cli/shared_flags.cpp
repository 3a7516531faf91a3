#include <algorithm>
#include <csignal>

#include <fmt/ranges.h>

#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/dist/launch.h>
#include <widegrad/optim/muon.h>
#include <widegrad/optim/sgd.h>

namespace wg::cli {
namespace {

constexpr int64_t kDefaultSeqLen = 1024;
constexpr double kSgdMomentum = 0.9, kMuonMomentum = optim::MuonOptions().momentum;

void log_device(Device device, int ranks) {
  logging::info("device {} ({}){}{}", device, device_info(device).name,
                device.is_cpu() ? ", " + format_count(num_threads(), "thread") : "",
                ranks > 1 ? ", " + format_count(ranks, "rank") : "");
}

}  // namespace

void use_threads(std::optional<int> asked) {
  set_num_threads(asked.value_or(std::min(num_threads(), kMaxThreads)));
}

void MachineFlags::declare(Flags& flags, bool with_ranks) {
  flags.add("--device NAME", device, "auto, cpu, cuda or cuda:N; auto takes a GPU if there is one");
  flags.add("--threads N", threads, "CPU threads per process (default: its share of the cores)",
            between(1, kMaxThreads));
  if (!with_ranks) return;
  flags.add("--ranks N", ranks, "Start this many processes here, one per GPU (default: 1, or the launcher's)",
            at_least(1));
  flags.add("--share-gpu", share_gpu, kShareGpuHelp);
}

bool MachineFlags::starts_ranks() const { return ranks.value_or(1) > 1 && !dist::launched(); }

int MachineFlags::supervise() const {
  const int count = ranks.value_or(1);
  WG_REQUIRE(count <= dist::kMaxLocalRanks,
             "--ranks {}: one machine runs at most {}; start more with torchrun, srun or mpirun", count,
             dist::kMaxLocalRanks);
  // The ranks answer these signals, and their exit status is this process's.
  for (const int signal : dist::stop_signals()) std::signal(signal, [](int) {});
  return dist::supervise(count, dist::own_command());
}

std::shared_ptr<dist::Communicator> MachineFlags::join() const {
  std::shared_ptr<dist::Communicator> communicator = dist::join({.device = device, .share_gpu = share_gpu});
  const int size = communicator->size();
  WG_REQUIRE(ranks.value_or(size) == size, "--ranks is {}, but the launcher started {}; leave the flag out",
             *ranks, size);
  use_threads(threads);
  if (communicator->rank() == 0) log_device(communicator->device(), size);
  return communicator;
}

int MachineFlags::ranks_on(Device own) const {
  if (own.is_cpu()) return dist::ranks_on_this_machine();
  if (!share_gpu) return 1;
  return static_cast<int>(
      ceil_div(dist::ranks_on_this_machine(), device.starts_with("cuda:") ? 1 : cuda_device_count()));
}

int64_t MachineFlags::memory_per_rank(const dist::Communicator& communicator) const {
  const Device own = communicator.device();
  return own.is_cpu() ? usable_memory(own, ranks_on(own)) : usable_memory(own) / ranks_on(own);
}

int64_t MachineFlags::free_memory_per_rank(dist::Communicator& communicator) const {
  const Device own = communicator.device();
  int64_t least = memory_per_rank(communicator);
  for (const std::string& text :
       communicator.all_gather_text(fmt::to_string(free_memory(own, ranks_on(own))), "free memory"))
    least = std::min<int64_t>(least, std::stoll(text));
  return least;
}

int MachineFlags::threads_for_one_rank() const {
  if (threads || !dist::launched() || std::getenv("OMP_NUM_THREADS") != nullptr) return num_threads();
  return std::min(device_info(Device::cpu()).processors, kMaxThreads);
}

Device MachineFlags::select() const {
  const Device selected = select_device(device);
  use_threads(threads);
  log_device(selected, 1);
  return selected;
}

void RecipeFlags::declare(Flags& flags) {
  std::vector<std::string_view> names;
  for (const optim::NamedRecipe& preset : optim::recipe_presets()) names.push_back(preset.name);
  const std::vector<std::string> floats = {"fp32", "bf16", "fp16"};
  flags.add("--precision NAME", precision, fmt::format("The recipe: {}", fmt::join(names, ", ")));
  flags.add("--param-dtype DTYPE", params, "Changes the recipe's weights", one_of(floats));
  flags.add("--grad-dtype DTYPE", grads, "Changes its gradients", one_of(floats));
  flags.add("--master KIND", master, "Changes its master weights",
            one_of({"none", "fp32", "split", "kahan"}));
  flags.add("--rounding KIND", rounding, "Changes its rounding", one_of({"nearest", "stochastic"}));
  flags.add("--moment-dtype DTYPE", moments, "Changes its optimizer moments", one_of(floats));
  flags.add("--loss-scaling KIND", loss_scaling, "Changes its loss scaling", one_of({"none", "dynamic"}));
  flags.add("--products KIND", products, "Changes what its projections multiply in",
            one_of({"params", "fp8"}));
}

optim::Recipe RecipeFlags::recipe() const {
  std::string text = precision;
  const std::pair<const char*, const std::string&> fields[] = {
      {"params", params},     {"grads", grads},     {"master", master},
      {"rounding", rounding}, {"moments", moments}, {"loss-scaling", loss_scaling},
      {"products", products}};
  for (const auto& [field, value] : fields) {
    if (!value.empty()) text += fmt::format(",{}={}", field, value);
  }
  try {
    return optim::parse_recipe(text);
  } catch (const InputError& error) {
    refuse("--precision {}: {}", text, error.what());
  }
}

void RuleFlags::declare_name(Flags& flags) {
  flags.add("--optimizer NAME", name,
            "The update rule; muon is for the blocks' matrices, with adamw for the rest",
            one_of({"adamw", "sgd", "muon"}));
}

void RuleFlags::declare(Flags& flags) {
  declare_name(flags);
  flags.add("--beta1 X", beta1, "AdamW's decay of the gradients' mean", between(0, 1));
  flags.add("--beta2 X", beta2, "AdamW's decay of their mean square", between(0, 1));
  flags.add("--momentum X", momentum, "The momentum of SGD (default: 0.9) or Muon (0.95)", between(0, 1));
}

optim::Rule RuleFlags::rule() const {
  if (name == "sgd") return optim::sgd({.momentum = momentum.value_or(kSgdMomentum)});
  return optim::adamw({.beta1 = beta1, .beta2 = beta2});
}

std::optional<optim::Rule> RuleFlags::matrix_rule() const {
  if (name != "muon") return {};
  return optim::muon({.momentum = momentum.value_or(kMuonMomentum)});
}

train::Facts RuleFlags::settings() const {
  if (name == "sgd") return {{"momentum", fmt::to_string(momentum.value_or(kSgdMomentum))}};
  train::Facts facts = {{"beta1", fmt::to_string(beta1)}, {"beta2", fmt::to_string(beta2)}};
  if (name == "muon") facts["momentum"] = fmt::to_string(momentum.value_or(kMuonMomentum));
  return facts;
}

void declare_recompute(Flags& flags, bool& blocks, bool& activations) {
  flags.add_switch("--recompute [LEVEL]", "blocks",
                   "Save memory by running things again in the backward pass: whole blocks (blocks, the "
                   "default level), or "
                   "only norms and activations (activations), which takes far less time",
                   [&](const std::string& word) {
                     activations = word == "activations";
                     blocks = word == "blocks";
                     if (activations || blocks || CLI::detail::lexical_cast(word, blocks)) return;
                     throw CLI::ValidationError(
                         "--recompute",
                         fmt::format("must be blocks, activations, true or false, got '{}'.{}", excerpt(word),
                                     suggestion(word, {"blocks", "activations"})));
                   });
}

void declare_sharding(Flags& flags, optim::Sharding& sharding) {
  flags.add("--zero N", sharding.zero,
            "Shard the optimizer's state (1), gradients too (2), or weights too (3)", between(1, 3));
  flags.add("--offload", sharding.offload, "Keep what --zero shards in pinned host memory");
}

int64_t fit_seq_len(train::ModelSource& model, std::optional<int64_t> asked) {
  const int64_t context = model.spec.context_length();
  if (!asked && model.checkpoint) asked = model.trained_seq_len();
  const int64_t seq_len = asked.value_or(std::min(context, kDefaultSeqLen));
  WG_REQUIRE(seq_len <= context || model.is_preset(),
             "--seq-len {} is longer than the context of {}; use {} or less", seq_len, model.folder.string(),
             context);
  if (seq_len > context) model.spec = model.spec.with("context_length", seq_len);
  return seq_len;
}

void warn_of_wrong_tokenizer(const train::ModelSource& model, const train::TokenizerSource& source) {
  if (!model.has_weights()) return;
  const data::Tokenizer& tokenizer = source.tokenizer;
  const std::string folder = model.folder.string(), own = model.trained_tokenizer();
  const int64_t ids = model.spec.vocab_size();
  if (tokenizer.is_bytes() && ids > 256) {
    logging::warning("{} has {} token ids but no tokenizer, so text is taken as bytes; --tokenizer names one",
                     folder, ids);
  } else if (!own.empty() && own != tokenizer.fingerprint()) {
    logging::warning("{} was trained with another tokenizer than the one that --tokenizer names", folder);
  } else if (tokenizer.vocab_size() > ids) {
    logging::warning("the tokenizer has {} ids, and {} only {}; is it that model's?", tokenizer.vocab_size(),
                     folder, ids);
  }
}

}  // namespace wg::cli
