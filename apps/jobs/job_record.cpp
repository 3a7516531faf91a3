#include <algorithm>

#include <widegrad/apps/jobs/hub_cache.h>
#include <widegrad/apps/jobs/job_record.h>
#include <widegrad/apps/text/tokenizer_source.h>
#include <widegrad/core/text.h>
#include <widegrad/dist/launch.h>

namespace wg::train {
namespace {

namespace fs = std::filesystem;

/// Thousands of paths from a shell's `*` would not fit in a manifest.
constexpr size_t kLongestFact = 1 << 20;

// The fields that a run remembers, by the names of their flags. J is Job, const or not.

template <class J, class Visit>
void visit_loss_settings(J& job, const Visit& visit) {
  visit("steps", job.steps);
  visit("batch", job.batch);
  visit("lr", job.lr);
  visit("schedule", job.schedule);
  visit("warmup", job.warmup);
  visit("final-lr-fraction", job.final_lr_fraction);
  visit("decay-fraction", job.decay_fraction);
  visit("weight-decay", job.weight_decay);
  visit("clip", job.clip);
  visit("beta1", job.beta1);
  visit("beta2", job.beta2);
  visit("momentum", job.momentum);
  visit("group", job.groups);
  visit("dropout", job.dropout);
  visit("lora-dropout", job.lora.dropout);
  visit("dpo-beta", job.dpo_beta);
}

template <class J, class Visit>
void visit_other_settings(J& job, const Visit& visit) {
  visit("data", job.data);
  visit("val", job.val);
  visit("mix", job.mix);
  visit("seq-len", job.seq_len);
  visit("seed", job.seed);
  visit("optimizer", job.optimizer);
  visit("precision", job.precision);
  visit("micro-batch", job.micro_batch);
  visit("device", job.machine.device);
  visit("threads", job.machine.threads);
  visit("ranks", job.machine.ranks);
  visit("share-gpu", job.machine.share_gpu);
  visit("zero", job.zero);
  visit("offload", job.offload);
  visit("recompute", job.recompute);
  visit("deterministic", job.deterministic);
  visit("cuda-graph", job.cuda_graph);
  visit("autotune", job.autotune);
  visit("save-every", job.save_every);
  visit("keep", job.keep);
  visit("val-every", job.val_every);
  visit("val-tokens", job.val_tokens);
  visit("log-every", job.log_every);
  visit("tensorboard", job.tensorboard);
  visit("diagnostics", job.diagnostics);
  visit("peak-tflops", job.peak_tflops);
}

template <class J, class Visit>
void visit_field_names(J& job, const Visit& visit) {
  visit("text-field", job.reading.text_field);
  visit("prompt-field", job.reading.prompt_field);
  visit("completion-field", job.reading.completion_field);
  visit("messages-field", job.reading.messages_field);
}

template <class J, class Visit>
void visit_reading(J& job, const Visit& visit) {
  visit("format", job.reading.format);
  visit("skip-bad-records", job.reading.skip_bad_records);
  visit("prefers-chats", job.reading.prefers_chats);
  visit("ignore-keys", job.reading.ignored_keys);
  visit("packing", job.packing);
  visit("objective", job.objective_kind);
}

/// What made the run's model of the one that it began with.
template <class J, class Visit>
void visit_model_changes(J& job, const Visit& visit) {
  visit("adapter", job.adapter);
  visit("tokenizer", job.tokenizer);
  visit("chat-format", job.chat_format);
  visit("vocab-size", job.vocab_size);
  visit("set", job.set);
  visit("lora-rank", job.lora.rank);
  visit("lora-alpha", job.lora.alpha);
  visit("lora-targets", job.lora.targets);
  visit("lora-embeddings", job.lora.embeddings);
}

/// A link keeps its name, which may say what format its target has.
fs::path whole_path(const fs::path& path) {
  const fs::path whole = fs::absolute(path);
  const bool is_named = whole.has_filename() && whole.filename() != "." && whole.filename() != "..";
  return is_named ? fs::weakly_canonical(whole.parent_path()) / whole.filename()
                  : fs::weakly_canonical(whole / "");
}

/// The folder that a run lies in.
fs::path place_of(const fs::path& run) { return whole_path(run / ".."); }

std::vector<std::string> names_of(OptimizerKind /*kind*/) { return {"adamw", "sgd", "muon"}; }
std::vector<std::string> names_of(ObjectiveKind /*kind*/) { return {"lm", "dpo"}; }
std::vector<std::string> names_of(Recompute /*kind*/) { return {"none", "activations", "blocks"}; }
std::vector<std::string> names_of(data::Packing /*kind*/) { return {"stream", "records", "by_kind"}; }

template <class T>
constexpr bool kIsList = false;
template <class T>
constexpr bool kIsList<std::vector<T>> = true;

template <class T>
std::string text_of(const T& value) {
  if constexpr (std::is_same_v<T, fs::path>) {
    return whole_path(value);
  } else if constexpr (std::is_same_v<T, optim::Recipe> || std::is_same_v<T, optim::ScheduleKind> ||
                       std::is_same_v<T, Group>) {
    return to_string(value);
  } else if constexpr (std::is_enum_v<T>) {
    return names_of(value).at(static_cast<size_t>(value));
  } else if constexpr (std::is_same_v<T, Json::Members>) {
    return Json(std::map<std::string, Json>(value.rbegin(), value.rend())).dump();
  } else if constexpr (kIsList<T>) {
    std::vector<std::string> texts(value.size());
    std::ranges::transform(value, texts.begin(), text_of<typename T::value_type>);
    return Json(texts).dump();
  } else {
    return fmt::to_string(value);
  }
}

template <class T>
bool is_given(const T& field) {
  if constexpr (requires { field.given(); }) {
    return field.given();
  } else if constexpr (requires { field.empty(); }) {
    return !field.empty();
  } else {
    return static_cast<bool>(field);
  }
}

/// Puts the fields that have a value into `facts`.
struct Write {
  Facts& facts;
  bool with_defaults = true;

  template <class T>
  void operator()(const char* key, const T& field) const {
    if constexpr (requires { field.given(); }) {
      if (with_defaults || field.given()) facts[key] = text_of(*field);
    } else if constexpr (requires { field.has_value(); }) {
      if (field) facts[key] = text_of(*field);
    } else if (is_given(field)) {
      facts[key] = text_of(field);
    }
  }
};

/// Fills in the fields that were not given.
struct Recall {
  const Facts& facts;
  fs::path run = {};  ///< Where it is now.

  /// It may have moved with the run.
  fs::path find(const fs::path& stored) const {
    const auto is_there = [](const fs::path& path) {
      return path_exists(path) || path_exists(path.string() + ".idx");
    };
    if (is_there(stored) || !facts.contains("place")) return stored;
    const fs::path beside = whole_path(place_of(run) / stored.lexically_relative(facts.at("place")));
    return is_there(beside) ? beside : stored;
  }

  template <class T>
  T parse(const std::string& text, const char* key) const {
    const std::string source = fmt::format("{}: its {}", run.string(), key);
    if constexpr (std::is_same_v<T, std::string>) {
      return text;
    } else if constexpr (std::is_same_v<T, fs::path>) {
      return find(text);
    } else if constexpr (std::is_same_v<T, optim::Recipe>) {
      return optim::parse_recipe(text);
    } else if constexpr (std::is_same_v<T, Group>) {
      return parse_group(text);
    } else if constexpr (std::is_same_v<T, optim::ScheduleKind>) {
      return optim::parse_schedule_kind(text);
    } else if constexpr (std::is_enum_v<T>) {
      const std::vector<std::string> names = names_of(T());
      WG_REQUIRE(std::ranges::count(names, text) > 0, "{} is '{}', which this release lacks", source,
                 excerpt(text));
      return static_cast<T>(std::ranges::find(names, text) - names.begin());
    } else if constexpr (std::is_same_v<T, Json::Members>) {
      return Json::parse(text, source).members();
    } else if constexpr (kIsList<T>) {
      T list;
      for (const Json& each : Json::parse(text, source).elements())
        list.push_back(parse<typename T::value_type>(each.as<std::string>(), key));
      return list;
    } else {
      return Json::parse(text, source).as<T>();
    }
  }

  template <class T>
  void operator()(const char* key, T& field) const {
    if (is_given(field) || !facts.contains(key)) return;
    if constexpr (requires { *field; }) {
      field = parse<std::remove_cvref_t<decltype(*field)>>(facts.at(key), key);
    } else {
      field = parse<T>(facts.at(key), key);
    }
  }
};

/// Notes whether any field was given.
struct AnyGiven {
  bool& any;

  void operator()(const char* /*key*/, const auto& field) const { any = any || is_given(field); }
};

bool is_same_place(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  return fs::equivalent(a, b, ignored);
}

/// The model is the run itself, which needs nothing else, unless the job speaks of the one that it began
/// with.
void recall_model(RecalledJob& recalled, const Recall& recall, const fs::path& checkpoint) {
  Job& job = recalled.job;
  bool changes = false;
  visit_model_changes(job, AnyGiven{changes});
  // That one also has the tokenizer with which to mend the run's.
  const auto first = recall.facts.find("model");
  changes |= first != recall.facts.end() && !checkpoint.empty() && !tokenizer_damage(recall.run).empty() &&
             (!first->second.starts_with('/') || path_exists(recall.find(first->second)));
  if (!job.model.given() && !changes && !checkpoint.empty())
    job.model = (checkpoint / "").string();  // no preset's name
  const auto* const name = std::get_if<std::string>(&*job.model);
  recalled.is_own_model = job.model.given() && name != nullptr && is_same_place(*name, checkpoint);
  if (recalled.is_own_model) return;
  const bool names_format = !job.chat_format.empty();
  visit_model_changes(job, recall);
  if (!names_format && job.chat_format.starts_with('/')) job.chat_format = recall.find(job.chat_format);
  if (job.model.given() || first == recall.facts.end()) return;
  job.model = first->second.starts_with('/') ? recall.find(first->second).string() : first->second;
}

/// A companion that is a run may have gone on since, so the checkpoint that was used is taken again.
void recall_companions(Job& job, const Recall& recall) {
  for (size_t i = 0; i < job.companions.size(); ++i) {
    const auto* const name = std::get_if<std::string>(&job.companions[i]);
    fs::path used;
    recall(companion_fact(i).c_str(), used);
    if (name != nullptr && !used.empty() && is_same_place(run_folder_of(used), *name))
      job.companions[i] = used.string();
  }
}

void recall_settings(Job& job, const Recall& recall) {
  const Job asked = job;
  if (!job.steps) recall("epochs", job.epochs);
  visit_loss_settings(job, recall);
  visit_other_settings(job, recall);
  recall_reading(job, recall.facts);
  if (job.epochs) job.steps = asked.steps;
  if (job.objective_kind != ObjectiveKind::dpo) job.dpo_beta = asked.dpo_beta;
  if (job.dataset) job.data = job.val = {};
  if (job.mix.size() != job.data.size()) job.mix = asked.mix;
  if (dist::launched() || job.machine.communicator) job.machine.ranks = asked.machine.ranks;
  const auto require_there = [&](const Paths& given, const Paths& recalled, const char* flag) {
    for (const fs::path& path : given.empty() ? recalled : Paths()) {
      WG_REQUIRE(path_exists(path) || path_exists(path.string() + ".idx"),
                 "{} was trained with {}, which is not there now; give its new place as {}",
                 recall.run.string(), path.string(), flag);
    }
  };
  require_there(asked.data, job.data, "--data");
  require_there(asked.val, job.val, "--val");
}

}  // namespace

std::string companion_fact(size_t number) { return fmt::format("companion-{}", number); }

fs::path recorded_path(const Facts& facts, const char* key, const fs::path& run) {
  return facts.contains(key) ? Recall{facts, run}.find(facts.at(key)) : fs::path();
}

void recall_reading(Job& job, const Facts& facts) {
  bool names_fields = false;
  visit_field_names(job, AnyGiven{names_fields});
  if (!names_fields) visit_field_names(job, Recall{facts});
  visit_reading(job, Recall{facts});
  Recall{facts}("dpo-beta", job.dpo_beta);
}

RecalledJob::RecalledJob(Job asked) : job(std::move(asked)) {
  names_data = !job.data.empty() || !job.val.empty() || !job.mix.empty() || job.seq_len || job.dataset;
  visit_field_names(job, AnyGiven{names_data});
  visit_reading(job, AnyGiven{names_data});
  // The cache's main branch may move on, so a run remembers the snapshot.
  if (const auto* const name = std::get_if<std::string>(&*job.model); name != nullptr && job.model.given())
    job.model = find_in_hub_cache(*name).string();
  for (std::optional<fs::path>* path : {&job.adapter, &job.base, &job.tokenizer})
    if (*path) *path = find_in_hub_cache(**path);
  if (job.out.empty()) return;

  fs::path checkpoint = job.out, run = job.out;
  std::optional<Facts> recorded = recorded_job(job.out);
  if (recorded) {
    const auto origin = recorded->find("from");
    WG_REQUIRE(
        job.from.empty() ||
            (origin != recorded->end() &&
             whole_path(Recall{*recorded, run}.find(origin->second) / "") == whole_path(job.from / "")),
        "{} is a run already, and no branch of {}; choose a new folder, or leave --from out to resume it",
        job.out.string(), job.from.string());
    job.from.clear();
  } else if (Facts started = starting_job(job.out);
             job.from.empty() && !started.empty() && !started.contains("programs-own")) {
    // It was stopped before its first checkpoint.
    recorded = std::move(started);
    Recall{*recorded, run}("from", job.from);
    checkpoint = job.from;
    names_data = true;
  } else if (!job.from.empty()) {
    checkpoint = job.from;
    run = run_folder_of(job.from);
    recorded = recorded_job(job.from);
    WG_REQUIRE(recorded, "--from {}: is neither a checkpoint nor a run that has one", job.from.string());
  } else {
    return;
  }
  branches = !job.from.empty();
  facts = std::move(*recorded);

  const Recall recall{facts, run};
  recall_model(*this, recall, checkpoint);
  recall_companions(job, recall);
  recall_settings(job, recall);
  if (!facts.contains("held-out-tokens")) return;
  const auto value = [&]<class T>(const char* key, T otherwise) {
    return facts.contains(key) ? recall.parse<T>(facts.at(key), key) : otherwise;
  };
  division = {{value("held-out-tokens", int64_t{0}), value("held-out-by-content", true)},
              value("least-rows", int64_t{0})};
  job.reading.strict_splits = value("strict-splits", true);
}

Job Job::recalled() const { return RecalledJob(*this).job; }

Facts job_facts(const RecalledJob& recalled, bool settled) {
  const Job& job = recalled.job;
  Facts facts = recalled.facts;
  for (const char* key :
       {"epochs", "mix", "strict-splits", "text-field", "prompt-field", "completion-field", "messages-field"})
    facts.erase(key);
  const Write write{facts, settled};
  facts["place"] = place_of(job.out);
  write("from", job.from);
  write("epochs", job.epochs);
  write("programs-own", job.objective || !std::holds_alternative<std::string>(*job.model));
  visit_loss_settings(job, write);
  visit_other_settings(job, write);
  visit_field_names(job, write);
  visit_reading(job, write);
  if (const auto& division = recalled.division) {
    facts["held-out-tokens"] = text_of(division->held_out.most_tokens);
    facts["held-out-by-content"] = text_of(division->held_out.by_content);
    facts["least-rows"] = text_of(division->least_rows);
  }
  if (!job.reading.strict_splits) facts["strict-splits"] = "false";
  if (!recalled.is_own_model) {
    visit_model_changes(job, write);
    if (names_chat_file(job.chat_format)) write("chat-format", fs::path(job.chat_format));
    if (const auto* const name = std::get_if<std::string>(&*job.model))
      facts["model"] = path_exists(fs::path(*name) / "config.json") ||
                               std::ranges::count(nn::ModelSpec::preset_names(), *name) == 0
                           ? text_of(fs::path(*name))
                           : *name;
  }
  std::erase_if(facts, [](const auto& fact) { return fact.second.size() > kLongestFact; });
  return facts;
}

std::string changed_settings(const RecalledJob& settled) {
  Facts now, before;
  visit_loss_settings(settled.job, Write{now});
  Facts recorded = settled.facts;
  recorded.emplace("group", "none");
  std::erase_if(now,
                [&](const auto& fact) { return fact.first == "steps" || !recorded.contains(fact.first); });
  for (const auto& fact : now) before[fact.first] = recorded.at(fact.first);
  return data::difference(before, now);
}

}  // namespace wg::train
