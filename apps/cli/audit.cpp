// widegrad audit
#include <algorithm>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/cli/subject_flags.h>
#include <widegrad/apps/jobs/plan.h>
#include <widegrad/apps/tools/study/audit_page.h>
#include <widegrad/apps/train/token_loss.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/file.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::cli {

int run_audit(Flags& flags) {
  SubjectFlags subject_flags;
  RecipeFlags recipe;
  MachineFlags machine;
  std::optional<int64_t> seq_len, micro_batch;
  std::optional<std::filesystem::path> out;
  int64_t batch = 4;
  uint64_t seed = 0;
  train::AuditOptions options;
  bool json = false;
  subject_flags.declare(flags);
  flags.add_config();
  recipe.declare(flags);
  flags.add("--seq-len T", seq_len, "Tokens per sequence (default: the model's context, up to 1024)",
            between(1, nn::GptConfig::kMaxContextLength));
  flags.add("--batch N", batch, "Sequences in the step", between(1, train::Options::kMaxBatch));
  flags.add("--micro-batch N", micro_batch, "The most per forward pass (default: what fits)", at_least(1));
  flags.add("--lr X", options.lr, "The size of an update, for the share that rounding loses",
            between(0, kMaxRate));
  flags.add("--seed N", seed, "For a preset's weights and the choice of sequences");
  machine.declare(flags, false);
  flags.add("--out FILE.html", out, "Also write a page, with a map by layer and one gradient's way");
  flags.add("--json", json, "Print the results as JSON");
  flags.parse(
      {"widegrad audit --model gpt2/ --data book.txt --seq-len 256 --out audit.html",
       "widegrad audit --model runs/book --data book.txt --precision bf16-pure --batch 64 --micro-batch 1"});

  options.recipe = recipe.recipe();
  WG_REQUIRE(!out || !path_exists(*out) || out->extension() == ".html",
             "--out {}: that exists and is not a page; give a name that ends in .html", out->string());
  // Found before the work and not after it.
  if (out) AtomicFile(*out).write("");
  const Subject subject = subject_flags.open(seq_len);
  const Device device = machine.select();
  // The fp32 pass takes the most. One moment stands in for the weights and gradients that are set aside.
  train::PlanRequest request{.model = subject.model.spec,
                             .recipe = optim::parse_recipe("fp32"),
                             .moments = 1,
                             .seq_len = subject.seq_len,
                             .device = device};
  const int64_t memory = usable_memory(device);
  const int64_t rows = request.micro_batch =
      micro_batch ? std::min(*micro_batch, batch) : train::choose_micro_batch(request, batch, memory);
  const int64_t needed = train::plan_memory(request).total();
  WG_REQUIRE(needed <= memory,
             "audit: needs {} of memory, and {} has {}; use a smaller --micro-batch, --seq-len or --model",
             format_bytes(needed), device, format_bytes(memory));

  const data::Dataset& data = subject.sources.train();
  const std::vector<int64_t> examples = data::examples_at(data, seed, 0, batch);
  const int64_t targets = data::count_targets(data, examples);
  WG_REQUIRE(targets > 0, "--data: no target of these {} counts; raise --batch",
             format_count(batch, "sequence"));
  options.loss_weight = 1 / double(targets);
  options.micro_batches = ceil_div(batch, rows);

  manual_seed(seed);
  const auto model = subject.model.build({.dtype = DType::fp32, .device = device});
  const train::LossFunction loss = train::token_loss(*model);
  const auto loss_of = [&](int64_t index) {
    const auto part = std::span(examples).subspan(index * rows, std::min(rows, batch - index * rows));
    return loss(data::read_batch(data, part, device));
  };
  const train::Audit audit = train::audit(*model, loss_of, options);
  if (out) {
    write_file(*out,
               study::to_html(audit, fmt::format("{} ({}): one step of {} x {} tokens, {} at a time, on {}.",
                                                 subject_flags.model, describe(subject.model.spec), batch,
                                                 subject.seq_len, rows, device_info(device).name)));
    logging::info("the page is {}", out->string());
  }
  print(json ? study::to_json(audit) : study::to_text(audit));
  return 0;
}

}  // namespace wg::cli
