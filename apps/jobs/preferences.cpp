#include <widegrad/apps/jobs/preferences.h>
#include <widegrad/core/text.h>

namespace wg::train {

void choose_objective(OpenJob& open, bool dpo_by_default) {
  Job& job = open.job;
  WG_REQUIRE(!job.objective || !job.objective_kind,
             "the job has an objective of its own, and an objective_kind");
  if (!job.objective && !job.objective_kind && dpo_by_default) job.objective_kind = ObjectiveKind::dpo;
  if (job.objective_kind)
    job.reading.preferences = open.is_dpo() ? data::Preferences::pairs : data::Preferences::chosen;
  if (!open.is_dpo()) return;
  WG_REQUIRE(!job.dataset,
             "DPO takes its pairs from `data`; for a data set of your own, use dpo_objective()");
  job.dpo_beta = job.dpo_beta.value_or(0.1);
  WG_REQUIRE(*job.dpo_beta > 0, "--dpo-beta must be above 0, got {}", *job.dpo_beta);
}

bool has_reference(const ModelSource& model) {
  if (model.lora) return model.lora->config.trained.empty();
  return model.checkpoint && model.checkpoint->manifest.job.contains(kReferenceFact);
}

void open_reference(OpenJob& open, OpenJob::Purpose purpose) {
  const ModelSource& model = open.model;
  if (model.lora) {
    WG_REQUIRE(
        has_reference(model),
        "DPO's reference is LoRA's base, and '{}' of that trains in full; leave --lora-embeddings out, or "
        "merge the adapter with `widegrad export` and tune that",
        excerpt(model.lora->config.trained.at(0)));
    return;
  }
  const bool is_plan = purpose == OpenJob::Purpose::plan;
  WG_REQUIRE(is_plan || model.has_weights(), "DPO starts from a trained model; give one as --model");
  if (is_plan || (purpose == OpenJob::Purpose::train && !open.is_own_model)) {
    open.companions = {model};
    return;
  }
  const std::string name = model.folder.string();
  WG_REQUIRE(has_reference(model),
             "{} is no DPO run, so it has no reference; to start DPO from it, give it as "
             "the --model of a new run",
             name);
  const std::filesystem::path folder =
      recorded_path(model.checkpoint.value().manifest.job, kReferenceFact, run_folder_of(model.folder));
  WG_REQUIRE(path_exists(folder),
             "{} began as {}, which DPO needs as its reference, and which is not there now; {}", name,
             printable(folder.string()),
             purpose == OpenJob::Purpose::train ? "give its new place as --model"
                                                : "put it back, or give --objective lm");
  ModelSource reference = ModelSource::open_trained(folder);
  reference.grow_vocabulary(model.spec.vocab_size());
  reference.spec = model.spec;
  open.companions = {reference};
}

}  // namespace wg::train
