#include "tests/emu/dry_run/dry_run.h"

#include <algorithm>
#include <array>

#include <widegrad/apps/jobs/plan.h>
#include <widegrad/apps/train/step_runner.h>
#include <widegrad/core/allocator.h>
#include <widegrad/kernels/tuning.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/fp8.h>
#include <widegrad/nn/hugging_face.h>
#include <widegrad/nn/peft.h>
#include <widegrad/optim/muon.h>

#include "tests/emu/queue.h"

namespace wg::emu {
namespace {

/// Enough for plans, a graph and every ring of buffers to have been set up.
constexpr int64_t kWarmUpSteps = 5;

/// Orders its stream as the NCCL communicator does.
class PaperCommunicator final : public dist::Communicator {
 public:
  PaperCommunicator(const DryRunOptions& options, Device gpu)
      : Communicator(0, options.ranks, gpu), options_(options), stream_(Stream::create(gpu)) {}

  void synchronize(std::string_view /*label*/) override {
    stream_.synchronize();
    wg::synchronize(device());
  }

 private:
  dist::Work issue(Collective collective) override {
    Event event;
    event.record(Stream::current(device()));
    stream_.wait(event);

    constexpr std::array kNames = {"reduce-scatter", "all-gather", "all-reduce", "broadcast"};
    const int64_t bytes = collective.tensor.nbytes();
    note_operand(collective.tensor.mutable_bytes(), bytes, bytes);
    Operation operation =
        make_operation(kNames.at(static_cast<size_t>(collective.kind)), WorkKind::collective, {});
    const int hops = (collective.kind == Kind::all_reduce ? 2 : 1) * (size() - 1);
    operation.seconds =
        hops * (options_.hop_seconds + static_cast<double>(bytes) / size() / options_.link_bytes_per_second);
    submit(stream_.native(), std::move(operation));

    event.record(stream_);
    return dist::Work([event, tensor = collective.tensor] { Stream::current(tensor.device()).wait(event); });
  }

  DryRunOptions options_;
  Stream stream_;
};

double stream_seconds(Device gpu) {
  const Stream stream = Stream::current(gpu);
  const QueueLock lock = lock_queues();
  return stream.native()->position.clock.seconds;
}

}  // namespace

void start_dry_runs() {
  settings().dry_run = true;
  settings().processors = 132;
  settings().memory_bytes = 85'029'158'912;
  kernels::set_plan_checks(false);
}

WorkCount DryRun::total(WorkKind kind) const {
  WorkCount sum = {kind};
  for (const auto& [name, count] : counters.work) {
    if (count.kind != kind) continue;
    sum.calls += count.calls;
    sum.bytes += count.bytes;
    sum.flops += count.flops;
    sum.seconds += count.seconds;
    sum.largest_operand_bytes = std::max(sum.largest_operand_bytes, count.largest_operand_bytes);
  }
  return sum;
}

DryRun dry_run(const DryRunOptions& options) {
  const Device gpu = Device::cuda();
  empty_cache(gpu);
  kernels::set_autotune(options.autotune);
  const std::shared_ptr<dist::Communicator> communicator =
      options.ranks == 1 ? dist::Communicator::alone(gpu) : std::make_shared<PaperCommunicator>(options, gpu);
  train::Options training = {.batch = options.batch,
                             .micro_batch = options.micro_batch,
                             .optimizer = {.recipe = optim::parse_recipe(options.precision),
                                           .weight_decay = 0.1,
                                           .clip = 1,
                                           .sharding = options.sharding},
                             .cuda_graph = options.cuda_graph};
  nn::ModelSpec spec = std::filesystem::is_directory(options.model) ? nn::read_hf_spec(options.model)
                                                                    : nn::ModelSpec::preset(options.model);
  spec = spec.with("context_length", std::max(spec.context_length(), options.seq_len));
  const bool lora = options.lora_rank > 0;
  const nn::LazyWeights lazy(!lora || options.sharding.zero == 3);
  const auto built = spec.build({.dtype = lora ? training.optimizer.recipe.param_dtype : DType::fp32,
                                 .device = gpu,
                                 .initialize = false,
                                 .recompute = options.recompute,
                                 .recompute_activations = options.recompute_activations});
  nn::LanguageModel& model = *built;
  const nn::LoraConfig adapter = {.rank = options.lora_rank};
  if (lora) nn::add_lora(model, adapter, nn::peft_sites(spec));
  std::vector<optim::Rule> rules = {training.rule};
  if (options.muon) {
    rules.push_back(optim::muon());
    training.optimizer.groups = {{.parameters = model.hidden_matrices(), .rule = rules.back()}};
  }
  optim::Optimizer optimizer(model.parameters(), training.rule, training.optimizer, communicator);
  nn::use_fp8(model, training.optimizer.recipe.products == optim::Products::fp8);
  const train::Objective objective = {.sum = train::token_loss(model)};
  const Tensor tokens = Tensor::zeros({1, options.seq_len}, DType::int32);
  const data::TensorDataset examples(tokens, tokens);

  // The trainer's loop: it reads a step's results once the next step is queued.
  train::StepRunner runner(model, optimizer, objective, examples, training, *communicator, 0,
                           kWarmUpSteps + 1);
  std::optional<train::StepRunner::Queued> unread;
  const auto take_step = [&](int64_t step) {
    train::StepRunner::Queued queued = runner.launch(step, [] { return false; });
    if (unread) runner.collect(*unread);
    unread = std::move(queued);
  };
  for (int64_t step = 1; step <= kWarmUpSteps; ++step) {
    // Before the second step, because a graph's memory is taken while it is captured.
    if (step == 2) reset_peak_memory(gpu);
    take_step(step);
  }
  take_counters();
  const double start = stream_seconds(gpu);
  take_step(kWarmUpSteps + 1);

  const MemoryStats memory = memory_stats(gpu);
  const auto share =
      static_cast<double>(train::share_of(options.batch, *communicator).size() * options.seq_len);
  const double flops_per_token = train::measure_pass({.job = {.model = spec, .seq_len = options.seq_len},
                                                      .lora = lora ? std::optional(adapter) : std::nullopt})
                                     .flops_per_token;
  DryRun result = {.counters = take_counters(),
                   .parameters = spec.outline()->parameter_count(),
                   .peak_bytes = memory.peak_bytes,
                   .reserved_bytes = memory.reserved_bytes,
                   .model_flops = share * flops_per_token,
                   .seconds = stream_seconds(gpu) - start};
  result.host_bytes =
      optim::footprint(optimizer.layout(), optimizer.recipe(), rules, options.sharding, gpu).host.total();
  for (const auto& [name, count] : result.counters.work) {
    if (count.kind == WorkKind::collective)
      result.sent_bytes += count.bytes / options.ranks * (options.ranks - 1) * (name == "all-reduce" ? 2 : 1);
  }
  runner.collect(*unread);
  communicator->synchronize("the end");
  return result;
}

}  // namespace wg::emu
