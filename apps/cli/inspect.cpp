// widegrad inspect
#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/job_flags.h>
#include <widegrad/apps/data/describe.h>
#include <widegrad/apps/data/readers/formats.h>
#include <widegrad/apps/jobs/hub_cache.h>
#include <widegrad/apps/jobs/open_job.h>
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/hugging_face.h>
#include <widegrad/nn/peft.h>
#include <widegrad/optim/saved_state.h>

namespace wg::cli {
namespace {

/// Wrapped under a label, as "key=value" words.
std::string facts_as_lines(std::string_view label, const train::Facts& facts) {
  std::string text = fmt::format("{:<11}", label);
  size_t column = text.size();
  for (const auto& [key, value] : facts) {
    const std::string word = printable(fmt::format(" {}={}", key, value));
    if (column + word.size() > 100) {
      text += fmt::format("\n{:<11}", "");
      column = 11;
    }
    text += word;
    column += word.size();
  }
  return facts.empty() ? "" : text + "\n";
}

void print_run(const std::filesystem::path& path, bool json) {
  const train::OpenCheckpoint checkpoint = train::read_run(path);
  if (const std::string damage = train::tokenizer_damage(train::run_folder_of(path)); !damage.empty())
    logging::warning("{}", damage);
  const train::Manifest& manifest = checkpoint.manifest;
  const optim::StateHeader& header = checkpoint.state.header();
  const dist::Layout layout = header.layout();

  size_t width = 9;
  for (const dist::ParameterSpec& spec : layout.parameters) width = std::max(width, spec.name.size());
  constexpr const char* kRow = "{:<{}}  {:<16}{:<7}{:<12}{:<8}{:<8}{:<7}{}\n";
  std::string table = fmt::format(kRow, "parameter", width, "shape", "dtype", "grad dtype", "master",
                                  "bucket", "ranks", "update");
  std::vector<Json> tensors;
  for (size_t i = 0; i < layout.parameters.size(); ++i) {
    const dist::ParameterSpec& spec = layout.parameters[i];
    const optim::Recipe own = header.recipe.with_own(spec.dtype);
    const std::string rule = spec.frozen ? "none" : header.rule_of(spec).name;
    const std::string dtype = to_string(own.param_dtype),
                      grad_dtype = spec.frozen ? "frozen" : to_string(spec.grad_dtype),
                      master = optim::to_string(spec.frozen ? optim::Master::none : own.master);
    const std::string update =
        printable(rule) + (spec.lr_scale != 1 ? fmt::format(", lr-scale={}", spec.lr_scale) : "") +
        (spec.weight_decay ? fmt::format(", weight-decay={}", *spec.weight_decay) : "");
    const std::vector<int> ranks = layout.owners(i);  // always neighbours
    table += fmt::format(kRow, printable(spec.name), width, spec.shape, dtype, grad_dtype, master,
                         layout.slots[i].bucket,
                         ranks.size() > 1 ? fmt::format("{}-{}", ranks.front(), ranks.back())
                                          : fmt::to_string(fmt::join(ranks, "")),
                         update);
    tensors.push_back(
        Json::object({{"name", spec.name},
                      {"shape", std::vector(spec.shape.begin(), spec.shape.end())},
                      {"dtype", dtype},
                      {"grad_dtype", grad_dtype},
                      {"master", master},
                      {"bucket", layout.slots[i].bucket},
                      {"ranks", ranks},
                      {"frozen", spec.frozen},
                      {"optimizer", rule},
                      {"lr_scale", spec.lr_scale},
                      {"weight_decay", spec.weight_decay ? Json(*spec.weight_decay) : Json()}}));
  }

  Json::Members members = {{"kind", "run"},
                           {"id", train::record_of(checkpoint).id},
                           {"checkpoint", checkpoint.folder.string()},
                           {"step", manifest.step},
                           {"parameters", layout.elements()}};
  std::string text = fmt::format("{:<12}{}\n{:<12}{} ({} skipped)\n{:<12}{}\n", "checkpoint",
                                 printable(checkpoint.folder.string()), "step", manifest.step,
                                 header.skipped_steps, "parameters", format_count(layout.elements()));
  for (const auto& [name, facts] : train::kManifestSections) {
    members.emplace_back(name, manifest.*facts);
    text += facts_as_lines(name, manifest.*facts);
  }
  members.emplace_back("job", manifest.job);
  members.emplace_back("tensors", tensors);
  json ? print_json(members) : print(text + "\n" + table);
}

void print_model(const std::filesystem::path& path, bool json) {
  const train::ModelSource source = train::ModelSource::open_folder(path);
  const int64_t parameters = source.spec.outline()->parameter_count();
  const std::string type = Json::read(source.folder / "config.json").get<std::string>("model_type", "gpt2");
  std::string tokenizer;
  try {
    const data::Tokenizer loaded = source.tokenizer({}).tokenizer;
    tokenizer = loaded.is_bytes() ? "none, so bytes" : fmt::format("BPE with {} ids", loaded.vocab_size());
  } catch (const InputError& error) {
    tokenizer = fmt::format("unusable: {}", error.what());
  }
  if (json) {
    return print_json({{"kind", "model"},
                       {"type", type},
                       {"parameters", parameters},
                       {"weights", source.has_weights()},
                       {"tokenizer", tokenizer},
                       {"config", source.spec.config()}});
  }
  print(fmt::format("model       {}: {}\nparameters  {}\nweights     {}\ntokenizer   {}\n", type,
                    printable(describe(source.spec)), format_count(parameters),
                    source.has_weights() ? "safetensors" : "none, so random", printable(tokenizer)));
}

/// As it is stored: only its base could say whether it fits.
void print_adapter(const std::filesystem::path& folder, bool json) {
  const Json config = Json::read(folder / nn::kPeftConfig);
  const SafetensorsReader weights(folder / nn::kPeftWeights);
  int64_t parameters = 0;
  for (const auto& stored : weights.tensors()) parameters += stored.second.shape.numel();
  if (json) {
    return print_json({{"kind", "adapter"},
                       {"parameters", parameters},
                       {"tensors", weights.tensors().size()},
                       {"config", config}});
  }
  train::Facts settings;
  for (const auto& [key, value] : config.members()) {
    const std::string text = value.is_string() ? value.as<std::string>() : value.dump();
    if (!value.is_null() && text != "false" && text != "{}") settings[key] = text;
  }
  print(fmt::format("{}parameters  {} in {}\n", facts_as_lines("adapter", settings), format_count(parameters),
                    format_count(std::ssize(weights.tensors()), "tensor")));
}

}  // namespace

int run_inspect(Flags& flags) {
  std::filesystem::path path;
  bool json = false;
  JobFlags shared(flags);
  flags.add("PATH", path, "A run, a checkpoint, a Hugging Face model or adapter, or a data file or folder")
      ->required();
  flags.add("--tokenizer DIR", shared.job.tokenizer, "For data: counts text's tokens, and decodes ids");
  shared.add_reading();
  flags.add("--json", json, "Print the description as JSON");
  shared.parse({"widegrad inspect runs/book", "widegrad inspect train_000001.bin --tokenizer gpt2/"});

  // A name with an extension is most likely a slip in that of a file.
  if (!data::format_by_name(path) && path.extension() != ".txt" && path.extension() != ".bin")
    path = train::find_in_hub_cache(path);
  std::error_code ignored;
  if (train::is_run_folder(path) || train::is_checkpoint_folder(path)) {
    print_run(path, json);
  } else if (is_directory(path, ignored) && exists(nn::resolve_hf_folder(path) / "config.json", ignored)) {
    print_model(path, json);
  } else if (is_directory(path, ignored) && exists(nn::resolve_hf_folder(path) / nn::kPeftConfig, ignored)) {
    print_adapter(nn::resolve_hf_folder(path), json);
  } else {
    train::TokenizerSource source;
    const data::ReadOptions reading = train::reading_to_show(shared.job, {path}, source);
    const data::DataDescription description = data::describe_data(path, source.tokenizer, reading);
    print(json ? to_json(description) + "\n" : to_string(description));
  }
  return 0;
}

}  // namespace wg::cli
