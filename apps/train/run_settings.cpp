#include <algorithm>

#include <fmt/ranges.h>

#include <widegrad/apps/run/record.h>
#include <widegrad/apps/train/run_settings.h>
#include <widegrad/apps/train/speed.h>
#include <widegrad/core/log.h>

namespace wg::train {
namespace {

void validate_options(const Options& options) {
  options.schedule.validate();
  options.optimizer.recipe.validate();
  options.optimizer.sharding.validate();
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
  WG_REQUIRE(
      !(options.cuda_graph && options.on_gradients),
      "Trainer: a CUDA graph runs no host code, so it cannot call on_gradients; choose one of the two");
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

}  // namespace

Options resolve_options(Options options, const dist::Communicator& communicator) {
  validate_options(options);
  const Device device = communicator.device();
  options.optimizer.seed = options.seed;
  const int64_t largest_share = ceil_div(options.batch, communicator.size());
  if (options.micro_batch == 0) options.micro_batch = largest_share;
  options.micro_batch = std::min(options.micro_batch, largest_share);
  if (options.peak_flops == 0 && device.is_cuda() && options.optimizer.recipe.param_dtype != DType::fp32) {
    options.peak_flops = peak_flops(device_info(device).name);
  }
  if (communicator.rank() == 0) {
    if (options.verbose && options.cuda_graph && device.is_cpu())
      logging::warning("a CUDA graph has no effect on the CPU");
    if (options.verbose && options.optimizer.sharding.offload && device.is_cpu())
      logging::warning("offloading has no effect on the CPU");
    warn_of_unreached_rate(options.schedule);
  }
  return options;
}

Manifest describe_run(const Options& options, const data::Dataset& data, const data::Dataset* validation,
                      const dist::Communicator& communicator) {
  const optim::Schedule& schedule = options.schedule;
  Manifest manifest{.model = options.model_facts,
                    .data = data.fingerprint(),
                    .validation = validation ? validation->fingerprint() : Facts{},
                    .fixed = {{"seed", fmt::to_string(options.seed)},
                              {"precision", to_string(options.optimizer.recipe)},
                              {"optimizer", options.rule.name}},
                    .settings = {{"steps", fmt::to_string(schedule.steps)},
                                 {"batch", fmt::to_string(options.batch)},
                                 {"schedule", to_string(schedule.kind)},
                                 {"lr", fmt::to_string(schedule.lr)},
                                 {"warmup", fmt::to_string(schedule.warmup)},
                                 {"final-lr-fraction", fmt::to_string(schedule.final_fraction)},
                                 {"decay-fraction", fmt::to_string(schedule.decay_fraction)},
                                 {"weight-decay", fmt::to_string(options.optimizer.weight_decay)},
                                 {"clip", fmt::to_string(options.optimizer.clip)},
                                 {kDataRulesSetting, kDataRules}},
                    .layout = {{"ranks", fmt::to_string(communicator.size())},
                               {"micro-batch", fmt::to_string(options.micro_batch)},
                               {"device", communicator.device().is_cuda() ? "cuda" : "cpu"},
                               {"threads", fmt::to_string(num_threads())}}};
  for (const optim::ParameterGroup& group : options.optimizer.groups) {
    if (group.rule) manifest.fixed["optimizer"] += "+" + group.rule->name;
  }
  const optim::Sharding& sharding = options.optimizer.sharding;
  if (sharding.zero > 1) manifest.layout["zero"] = fmt::to_string(sharding.zero);
  if (sharding.offload) manifest.layout["offload"] = "true";
  manifest.job = options.job;
  manifest.settings.insert(options.settings.begin(), options.settings.end());
  if (options.settings.contains(kDataRulesSetting))
    manifest.settings[kDataRulesSetting] = options.settings.at(kDataRulesSetting);
  manifest.layout.insert(options.layout.begin(), options.layout.end());
  return manifest;
}

void require_same_on_all_ranks(const Manifest& manifest, const Options& options,
                               dist::Communicator& communicator) {
  const Facts rhythm = {{"val-every", fmt::to_string(options.val_every)},
                        {"val-examples", fmt::to_string(options.val_examples)},
                        {"save-every", fmt::to_string(options.save_every)},
                        {"stop-after", fmt::to_string(options.stop_after)},
                        {"validates-first", fmt::to_string(options.validates_first)},
                        {"most-blown-steps", fmt::to_string(options.most_blown_steps)},
                        {"on_gradients", options.on_gradients ? "set" : "empty"}};
  for (const Facts* facts :
       {&manifest.model, &manifest.data, &manifest.validation, &manifest.settings, &rhythm}) {
    const std::vector<std::string> all = communicator.all_gather_text(fmt::format("{}", *facts), "settings");
    for (size_t rank = 1; rank < all.size(); ++rank) {
      WG_REQUIRE(all[rank] == all[0],
                 "all ranks need the same settings and data, but rank 0 has {} and rank {} has {}", all[0],
                 rank, all[rank]);
    }
  }
}

}  // namespace wg::train
