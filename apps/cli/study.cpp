// widegrad study
#include <algorithm>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/job_flags.h>
#include <widegrad/apps/jobs/open_job.h>
#include <widegrad/apps/tools/report/output_file.h>
#include <widegrad/apps/tools/study/study.h>
#include <widegrad/core/file.h>
#include <widegrad/core/log.h>
#include <widegrad/kernels/fp8.h>

namespace wg::cli {

int run_study(Flags& flags) {
  JobFlags shared(flags);
  train::Job& job = shared.job;
  std::filesystem::path out;
  std::vector<std::string> recipes;
  std::optional<std::string> memory;
  job.seq_len = 64;
  study::Options options;
  bool json = false;
  shared.add_data();
  shared.add_model();
  shared.add_lora();
  shared.add_tokenizer();
  flags.add("--out DIR", out, "The folder for study.html and study.json")->required();
  flags.add_config();
  flags.add("--recipes NAME...", recipes,
            "The recipes to compare, the baseline first (default: every preset)");
  shared.add_groups();
  flags.add_switch("--memory [SIZE]", "all",
                   "End with the recipe to use in this much, such as 24GiB, or in all of the device's",
                   [&](const std::string& size) { memory = size; });
  flags.add("--steps N", options.steps, "Optimizer steps per recipe", between(1, 1 << 24));
  shared.add_seq_len("Tokens per sequence (default: 64)");
  flags.add("--batch N", options.batch, "Sequences per step", between(1, train::Options::kMaxBatch));
  flags.add("--lr X", options.lr, "The peak learning rate", between(0, kMaxRate));
  flags.add("--depth N", options.depth, "The most micro-batches to accumulate", between(1, 1 << 20));
  flags.add("--seed N", options.seed, "For initial weights, data order and rounding");
  shared.add_device();
  flags.add("--json", json, "Print the results as JSON");
  shared.parse({"widegrad study --data book.txt --out study",
                "widegrad study --data book.txt --out study --lr 1e-3 --recipes fp32 bf16-nomaster "
                "bf16-grads,master=none"});

  for (const std::string& name : recipes) {
    const optim::Recipe recipe = optim::parse_recipe(name);
    WG_REQUIRE(std::count(options.recipes.begin(), options.recipes.end(), recipe) == 0,
               "--recipes: {} is given twice", recipe);
    options.recipes.push_back(recipe);
  }
  job.objective_kind = train::ObjectiveKind::lm;
  const train::OpenJob subject(job, train::OpenJob::Purpose::train);
  const data::Sources sources = subject.read_in_memory();
  if (job.lora.rank) options.lora = subject.model.lora.value().config;
  if (subject.model.lora && !options.lora)
    logging::info("the adapter is merged, and all of the model's weights train");
  options.groups = job.groups;
  options.model = subject.model.spec;
  options.build = [&](const nn::ModelOptions& how) {
    return options.lora ? subject.model.build(how) : subject.model.build_merged(how);
  };
  WG_REQUIRE(sources.validation() != nullptr, "--data: is too small to hold out a tenth; add data");
  options.device = job.machine.select();
  if (memory)
    options.memory =
        *memory == "all" || *memory == "true" ? usable_memory(options.device) : parse_memory(*memory);
  for (const auto& [name, recipe] : optim::recipe_presets()) {
    if (recipes.empty() && (recipe.products != optim::Products::fp8 || kernels::has_fp8(options.device)))
      options.recipes.push_back(recipe);
  }

  make_folder(out);
  const report::OutputFile page(out / "study.html", study::is_study_page, job.data),
      figures(out / "study.json", study::is_study_json, job.data);
  const study::Results results = study::run(sources.train(), *sources.validation(), options);
  page.write(study::to_html(results));
  figures.write(study::to_json(results));
  print(json ? study::to_json(results) : study::to_text(results));
  logging::info("plots are in {}", (out / "study.html").string());
  return 0;
}

}  // namespace wg::cli
