// widegrad audit
#include <algorithm>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/job_flags.h>
#include <widegrad/apps/jobs/claims.h>
#include <widegrad/apps/jobs/open_job.h>
#include <widegrad/apps/jobs/plan.h>
#include <widegrad/apps/tools/report/output_file.h>
#include <widegrad/apps/tools/study/audit_page.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/file.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::cli {

int run_audit(Flags& flags) {
  JobFlags shared(flags);
  train::Job& job = shared.job;
  std::optional<std::filesystem::path> out;
  train::AuditOptions options;
  bool json = false;
  job.batch = 4;
  shared.add_data();
  shared.add_model();
  shared.add_lora();
  shared.add_tokenizer();
  flags.add_config();
  shared.add_recipe();
  shared.add_seq_len();
  flags.add("--batch N", job.batch, "Sequences in the step", between(1, train::Options::kMaxBatch));
  flags.add("--micro-batch N", job.micro_batch, "The most per forward pass (default: what fits)",
            at_least(1));
  flags.add("--lr X", options.lr, "The size of an update, for the share that rounding loses",
            between(0, kMaxRate));
  flags.add("--seed N", job.seed, "For a preset's weights and the choice of sequences");
  shared.add_device();
  flags.add("--out FILE.html", out, "Also write a page, with a map by layer and one gradient's way");
  flags.add("--json", json, "Print the results as JSON");
  shared.parse(
      {"widegrad audit --model gpt2/ --data book.txt --seq-len 256 --out audit.html",
       "widegrad audit --model runs/book --data book.txt --precision bf16-pure --batch 64 --micro-batch 1"});

  options.recipe = job.precision.value_or(options.recipe);
  std::optional<report::OutputFile> page;
  if (out) page.emplace(*out, study::is_audit_page, job.data);
  job.objective_kind = train::ObjectiveKind::lm;
  const train::OpenJob subject(job, train::OpenJob::Purpose::train);
  const data::Sources sources = subject.read_in_memory();
  const Device device = job.machine.select();
  // The fp32 pass takes the most. SGD's moment stands in for the weights and gradients that are set aside.
  train::MemoryPlan plan = train::outline_plan(subject, device, 1);
  train::measured_state(plan);  // refuses groups as they were given
  plan.job.precision = optim::parse_recipe("fp32");
  plan.job.optimizer = train::OptimizerKind::sgd;
  for (train::Group& group : plan.job.groups) {
    group.optimizer = train::OptimizerKind::sgd;
    group.grad_dtype = group.param_dtype = DType::fp32;
  }
  const int64_t memory = usable_memory(device), batch = job.batch;
  const int64_t rows =
      job.micro_batch ? std::min(*job.micro_batch, batch) : train::choose_micro_batch(plan, batch, memory);
  plan.job.micro_batch = rows;
  plan = measured(plan);
  // The host holds the gradients of five passes.
  const int64_t needed = plan.total() + (device.is_cpu() ? 16 * plan.trained : 0);
  WG_REQUIRE(needed <= memory,
             "audit: needs {} of memory, and {} has {}; use a smaller --micro-batch, --seq-len or --model",
             format_bytes(needed), device, format_bytes(memory));

  const data::Dataset& data = sources.train();
  const std::vector<int64_t> examples = data::examples_at(data, job.seed, 0, batch);
  const int64_t targets = data::count_targets(data, examples);
  WG_REQUIRE(targets > 0, "--data: no target of these {} counts; raise --batch",
             format_count(batch, "sequence"));
  options.loss_weight = 1 / double(targets);
  options.micro_batches = ceil_div(batch, rows);

  train::require_claims(subject.model, train::claims_of(data), device);
  manual_seed(job.seed);
  const auto model = subject.model.build({.dtype = DType::fp32, .device = device});
  train::apply_groups(subject.job, *model);
  const train::LossFunction loss = train::token_loss(*model);
  const auto loss_of = [&](int64_t index) {
    const auto part = std::span(examples).subspan(index * rows, std::min(rows, batch - index * rows));
    return loss(data::read_batch(data, part, device));
  };
  const train::Audit audit = train::audit(*model, loss_of, options);
  if (out && page) {
    page->write(study::to_html(
        audit, fmt::format("{} ({}): one step of {} x {} tokens, {} at a time, on {}.",
                           shareable_path(std::get<std::string>(*job.model)), describe(subject.model.spec),
                           batch, subject.seq_len, rows, device_info(device).name)));
    logging::info("the page is {}", out->string());
  }
  print(json ? study::to_json(audit) : study::to_text(audit));
  return 0;
}

}  // namespace wg::cli
