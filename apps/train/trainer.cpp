#include <algorithm>
#include <atomic>
#include <utility>

#include <fmt/ranges.h>

#include <widegrad/apps/train/evaluate.h>
#include <widegrad/apps/train/progress.h>
#include <widegrad/apps/train/run_folder.h>
#include <widegrad/apps/train/signals.h>
#include <widegrad/apps/train/speed.h>
#include <widegrad/apps/train/step_runner.h>
#include <widegrad/apps/train/trainer.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/kernels/tuning.h>

namespace wg::train {
namespace {

void validate_options(const Options& options) {
  options.schedule.validate();
  options.optimizer.recipe.validate();
  const auto require_range = [](const char* name, int64_t value, int64_t low, int64_t high = INT64_MAX) {
    WG_REQUIRE(value >= low, "Trainer: {} must be at least {}, got {}", name, low, value);
    WG_REQUIRE(value <= high, "Trainer: {} must be at most {}, got {}", name, high, value);
  };
  require_range("schedule.steps", options.schedule.steps, 1, Options::kMaxSteps);
  require_range("batch", options.batch, 1, Options::kMaxBatch);
  require_range("micro_batch", options.micro_batch, 0);
  require_range("val_every", options.val_every, 0);
  require_range("val_examples", options.val_examples, 0);
  require_range("stop_after", options.stop_after, 0);
  require_range("save_every", options.save_every, 0);
  require_range("keep", options.keep, 0);
  WG_REQUIRE(!(options.cuda_graph && options.profile),
             "a profile waits for each kernel, which a CUDA graph cannot; choose one of the two");
  WG_REQUIRE(!options.tensorboard || !options.folder.empty(), "Trainer: tensorboard needs a folder");
}

void warn_of_unreached_rate(const optim::Schedule& schedule) {
  const double highest = schedule(std::clamp<int64_t>(schedule.warmup, 1, schedule.steps));
  if (highest == schedule.lr || (schedule.warmup == 0 && highest > 0.75 * schedule.lr)) return;
  logging::warning("the learning rate never reaches {:g}: its highest is {:.3g}; {}", schedule.lr, highest,
                   schedule.warmup > 0
                       ? "the warm-up is longer than the run, so lower --warmup or raise --steps"
                       : "the run is too short for a decay, so use --schedule constant or raise --steps");
}

bool is_due(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

std::string step_summary(const StepMetrics& metrics) {
  std::string text =
      fmt::format("loss {:.4f}, {} tok/s", metrics.loss, format_count(int64_t(metrics.tokens_per_s)));
  if (metrics.mfu) text += fmt::format(", MFU {:.1f}%", 100 * *metrics.mfu);
  return text;
}

}  // namespace

class Trainer::Loop {
 public:
  Loop(nn::Module& model, LossFunction loss, const data::Dataset& data, const data::Dataset* validation,
       Options options, std::shared_ptr<dist::Communicator> communicator);

  std::optional<StepMetrics> run();
  /// Advice for a run that has diverged.
  std::string way_back() const;
  std::filesystem::path folder() const { return folder_ ? folder_->path() : ""; }

  std::optional<optim::Optimizer> optimizer;
  int64_t steps_done = 0;
  std::atomic<bool> stop_requested = false;

 private:
  Manifest describe_run() const;
  void require_same_on_all_ranks() const;
  void resume(const Checkpoint& checkpoint);
  bool validates_at(int64_t step) const;
  bool saves_at(int64_t step) const;
  StepMetrics finish_step(const StepRunner::Outcome& outcome);
  void validate(StepMetrics& metrics);
  void save();

  nn::Module& model_;
  LossFunction loss_;
  const data::Dataset& data_;
  const data::Dataset* validation_;
  Options options_;
  std::shared_ptr<dist::Communicator> communicator_;
  std::optional<RunFolder> folder_;
  Manifest manifest_;
  int64_t position_ = 0;   // in the seeded order
  int64_t last_step_ = 0;  // of this call to run()
  int64_t saved_step_ = 0;
  bool verbose_ = false, skipping_ = false;
};

Trainer::Loop::Loop(nn::Module& model, LossFunction loss, const data::Dataset& data,
                    const data::Dataset* validation, Options options,
                    std::shared_ptr<dist::Communicator> communicator)
    : model_(model),
      loss_(std::move(loss)),
      data_(data),
      validation_(validation),
      options_(std::move(options)),
      communicator_(std::move(communicator)) {
  validate_options(options_);
  WG_REQUIRE(loss_, "Trainer: the loss function is empty");
  loss_ = checked_loss(std::move(loss_));
  WG_REQUIRE(data_.size() > 0, "Trainer: the data set has no examples");
  WG_REQUIRE(!validation_ || validation_->size() > 0,
             "Trainer: the validation set has no examples; pass null");
  WG_REQUIRE(!model_.parameters().empty(), "Trainer: the model has no parameters");
  if (!communicator_) communicator_ = dist::Communicator::alone(model_.parameters()[0].variable.device());
  const Device device = communicator_->device();
  verbose_ = options_.verbose && communicator_->rank() == 0;
  options_.optimizer.seed = options_.seed;
  const int64_t largest_share = ceil_div(options_.batch, communicator_->size());
  if (options_.micro_batch == 0) options_.micro_batch = largest_share;
  options_.micro_batch = std::min(options_.micro_batch, largest_share);
  if (options_.peak_flops == 0 && device.is_cuda() && options_.optimizer.recipe.param_dtype != DType::fp32) {
    options_.peak_flops = peak_flops(device_info(device).name);
  }
  if (verbose_ && options_.cuda_graph && device.is_cpu())
    logging::warning("a CUDA graph has no effect on the CPU");
  if (communicator_->rank() == 0) warn_of_unreached_rate(options_.schedule);

  if (!options_.folder.empty() || communicator_->size() > 1) manifest_ = describe_run();
  require_same_on_all_ranks();
  std::optional<Checkpoint> checkpoint;
  if (!options_.folder.empty()) {
    options_.default_facts.merge(
        Facts{{"seed", "0"}, {"precision", to_string(optim::Recipe())}, {"optimizer", optim::adamw().name}});
    checkpoint =
        folder_.emplace(options_.folder, *communicator_).find_checkpoint(manifest_, options_.default_facts);
  }
  model_.to(device);
  optimizer.emplace(model_.parameters(), options_.rule, options_.optimizer, communicator_);
  if (checkpoint) resume(*checkpoint);
  if (folder_) folder_->continue_after(steps_done, options_.tensorboard);
  // The memory in which the model was built has no further use.
  empty_cache(device);
}

Manifest Trainer::Loop::describe_run() const {
  const optim::Schedule& schedule = options_.schedule;
  Manifest manifest{.model = options_.model_facts,
                    .data = data_.fingerprint(),
                    .validation = validation_ ? validation_->fingerprint() : Facts{},
                    .fixed = {{"seed", fmt::to_string(options_.seed)},
                              {"precision", to_string(options_.optimizer.recipe)},
                              {"optimizer", options_.rule.name}},
                    .settings = {{"steps", fmt::to_string(schedule.steps)},
                                 {"batch", fmt::to_string(options_.batch)},
                                 {"schedule", to_string(schedule.kind)},
                                 {"lr", fmt::to_string(schedule.lr)},
                                 {"warmup", fmt::to_string(schedule.warmup)},
                                 {"final-lr-fraction", fmt::to_string(schedule.final_fraction)},
                                 {"decay-fraction", fmt::to_string(schedule.decay_fraction)},
                                 {"weight-decay", fmt::to_string(options_.optimizer.weight_decay)},
                                 {"clip", fmt::to_string(options_.optimizer.clip)}},
                    .layout = {{"ranks", fmt::to_string(communicator_->size())},
                               {"micro-batch", fmt::to_string(options_.micro_batch)},
                               {"device", communicator_->device().is_cuda() ? "cuda" : "cpu"},
                               {"threads", fmt::to_string(num_threads())}}};
  manifest.settings.insert(options_.settings.begin(), options_.settings.end());
  return manifest;
}

/// Ranks that disagree would train on a mixture, or wait for each other in different places.
void Trainer::Loop::require_same_on_all_ranks() const {
  const Facts rhythm = {{"val-every", fmt::to_string(options_.val_every)},
                        {"val-examples", fmt::to_string(options_.val_examples)},
                        {"save-every", fmt::to_string(options_.save_every)},
                        {"stop-after", fmt::to_string(options_.stop_after)}};
  for (const Facts* facts :
       {&manifest_.model, &manifest_.data, &manifest_.validation, &manifest_.settings, &rhythm}) {
    const std::vector<std::string> all =
        communicator_->all_gather_text(fmt::format("{}", *facts), "settings");
    for (size_t rank = 1; rank < all.size(); ++rank) {
      WG_REQUIRE(all[rank] == all[0],
                 "all ranks need the same settings and data, but rank 0 has {} and rank {} has {}", all[0],
                 rank, all[rank]);
    }
  }
}

void Trainer::Loop::resume(const Checkpoint& checkpoint) {
  optimizer->load(checkpoint.folder);
  if (!checkpoint.manifest.tuning.empty()) kernels::import_tuning(checkpoint.manifest.tuning);
  steps_done = saved_step_ = checkpoint.manifest.step;
  position_ = checkpoint.manifest.position;
  if (verbose_ && folder_) logging::info("resumed {} at step {}", folder_->name().string(), steps_done);
}

bool Trainer::Loop::validates_at(int64_t step) const {
  return validation_ && (step == options_.schedule.steps || is_due(step, options_.val_every));
}

bool Trainer::Loop::saves_at(int64_t step) const {
  return folder_ && (step == last_step_ || is_due(step, options_.save_every));
}

std::optional<StepMetrics> Trainer::Loop::run() {
  const int64_t first = steps_done + 1, steps = options_.schedule.steps;
  last_step_ = options_.stop_after > 0 ? std::min(steps, options_.stop_after) : steps;
  if (first > last_step_) {
    // The last validation may have failed, after its step was saved.
    if (folder_ && validation_ && steps_done == steps) {
      folder_->complete_record(steps, [&](StepMetrics& metrics) { validate(metrics); });
    }
    return {};
  }
  if (verbose_ && validation_ && options_.val_examples > 0 && options_.val_examples < validation_->size()) {
    logging::info("validation is capped at {} of its {} examples, evenly spaced", options_.val_examples,
                  validation_->size());
  }

  std::optional<StopSignals> signals;
  if (folder_) signals.emplace();
  const auto stop_wanted = [&] { return stop_requested || (signals && StopSignals::received()); };
  const bool alone = communicator_->size() == 1;
  // Reading a step's results only after the next is queued keeps the device and the network busy.
  const bool read_late = !options_.on_step && !(alone && communicator_->device().is_cpu());

  std::optional<Progress> progress;
  if (verbose_) progress.emplace("train", steps, steps_done);
  StepRunner runner(*optimizer, loss_, data_, options_, *communicator_, position_, last_step_ - steps_done);
  // From the third step on, a rank's vote warns the others in time of data that it cannot read.
  const std::string readable = alone || runner.can_read(1) ? "2" : runner.can_read(0) ? "1" : "0";
  const int least = std::stoi(std::ranges::min(communicator_->all_gather_text(readable, "reading data")));
  if (least < 2) last_step_ = steps_done + least;
  std::optional<StepRunner::Queued> unread;
  StepMetrics latest;
  const auto read = [&](const StepRunner::Queued& queued) {
    const StepRunner::Outcome outcome = runner.collect(queued);
    // Ranks read a vote when the next step is queued, at the latest, so that is where they can all stop.
    if (outcome.stop_wanted) last_step_ = std::min(last_step_, queued.step + 1);
    latest = finish_step(outcome);
    if (progress) progress->update(latest.step, step_summary(latest));
  };

  std::chrono::duration<double> profiled_time{};
  int64_t profiled_steps = 0;
  const wg::detail::ScopeExit unprofiled([&] {
    if (options_.profile) profile::set_enabled(false);
  });
  for (int64_t step = first; step <= last_step_ && runner.can_read(0); ++step) {
    // The first step pays for plans and fresh memory, and would blur the profile.
    const bool profiled = options_.profile && (step > first || step == last_step_);
    if (profiled) profile::set_enabled(true);
    const StepRunner::Queued queued = runner.launch(step, stop_wanted);
    if (profiled) {
      profile::set_enabled(false);
      profiled_time += queued.queued - queued.began;
      ++profiled_steps;
    }
    if (unread) read(*std::exchange(unread, std::nullopt));
    if (read_late && step < last_step_ && !validates_at(step) && !saves_at(step)) {
      unread = queued;
    } else {
      read(queued);
    }
    // With nobody to agree with, there is no need to wait for the vote.
    if (alone && !unread && stop_wanted()) break;
  }
  if (unread) read(*unread);
  save();
  stop_requested = false;
  progress.reset();
  runner.report_unreadable_data();
  if (profiled_steps > 0 && communicator_->rank() == 0) {
    logging::info("time per kernel, over {}:\n{}", format_count(profiled_steps, "step"),
                  profile_table(profile::take(), profiled_steps, profiled_time.count()));
  }
  return latest;
}

std::string Trainer::Loop::way_back() const {
  // The last update that was applied may be the one that did the harm.
  const int64_t suspect = std::max<int64_t>(steps_done + 1 - options_.optimizer.max_skipped_steps, 1);
  if (saved_step_ < suspect) return "";
  const std::vector<int64_t> saved = checkpoint_steps(folder());
  if (saved.empty() || saved.back() >= suspect) return ". No checkpoint from before that is left";
  return fmt::format(". To resume from before that, move the checkpoints from step {} on out of {}", suspect,
                     shown_path(folder() / "checkpoints"));
}

StepMetrics Trainer::Loop::finish_step(const StepRunner::Outcome& outcome) {
  StepMetrics metrics = outcome.metrics;
  const int64_t step = metrics.step;
  steps_done = step;
  skipping_ = metrics.skipped;
  position_ += options_.batch;
  if (outcome.targets == 0 && communicator_->rank() == 0) {
    logging::warning("step {}: every target is masked, so the loss and the gradient are zero", step);
  }
  if (options_.flops_per_token > 0 && options_.peak_flops > 0) {
    metrics.mfu =
        metrics.tokens_per_s * options_.flops_per_token / (options_.peak_flops * communicator_->size());
  }
  try {
    if (validates_at(step)) validate(metrics);
  } catch (const InputError&) {
    // Bad validation data has done the training no harm.
    if (folder_) folder_->record(metrics);
    save();
    throw;
  }
  if (verbose_ && (metrics.val_loss || is_due(step, options_.log_every))) {
    logging::info("step {}: {}, norm {:.3g}, lr {:.3g}{}", step, step_summary(metrics), metrics.grad_norm,
                  metrics.lr, metrics.val_loss ? fmt::format(", val_loss {:.4f}", *metrics.val_loss) : "");
  }
  if (folder_) folder_->record(metrics);
  if (saves_at(step)) save();
  if (options_.on_step) options_.on_step(metrics);
  return metrics;
}

void Trainer::Loop::validate(StepMetrics& metrics) {
  // Validation has shapes of its own, and the CPU's cache would keep its blocks beside training's.
  empty_cache(Device::cpu());
  const Evaluation result = evaluate(model_, loss_, *validation_, *communicator_,
                                     {options_.micro_batch, options_.val_examples, options_.verbose});
  empty_cache(Device::cpu());
  if (result.targets > 0) {
    metrics.val_loss = result.loss;
  } else if (communicator_->rank() == 0) {
    logging::warning("step {}: every validation target is masked, so there is no val_loss", metrics.step);
  }
}

/// Does nothing without a folder, or if this step is saved already.
void Trainer::Loop::save() {
  if (!folder_ || steps_done == saved_step_) return;
  manifest_.step = steps_done;
  manifest_.position = position_;
  manifest_.tuning = kernels::export_tuning();
  // While steps are being skipped these weights may be ruined, and older checkpoints the only way back.
  folder_->save(manifest_, *optimizer, skipping_ ? 0 : options_.keep);
  saved_step_ = steps_done;
  if (verbose_) logging::info("saved {}", shown_path(checkpoint_folder(folder(), steps_done)));
}

Trainer::Trainer(nn::Module& model, LossFunction loss, const data::Dataset& data,
                 const data::Dataset* validation, Options options,
                 std::shared_ptr<dist::Communicator> communicator)
    : loop_(std::make_unique<Loop>(model, std::move(loss), data, validation, std::move(options),
                                   std::move(communicator))) {}

Trainer::~Trainer() = default;
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;

std::optional<StepMetrics> Trainer::run() {
  try {
    return loop_->run();
  } catch (const optim::Diverged& error) {
    throw optim::Diverged(error.what() + loop_->way_back());
  }
}

void Trainer::request_stop() { loop_->stop_requested = true; }
int64_t Trainer::step() const { return loop_->steps_done; }
std::filesystem::path Trainer::folder() const { return loop_->folder(); }
optim::Optimizer& Trainer::optimizer() { return *loop_->optimizer; }

}  // namespace wg::train
