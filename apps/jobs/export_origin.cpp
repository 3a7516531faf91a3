#include <sstream>

#include <widegrad/apps/jobs/export_origin.h>
#include <widegrad/apps/jobs/lora_base.h>
#include <widegrad/apps/run/metrics.h>
#include <widegrad/core/log.h>
#include <widegrad/nn/peft.h>

namespace wg::train {

namespace fs = std::filesystem;

namespace {

constexpr const char* kUnknownMark = "unknown";

/// Copies of a run share its id, so the marks tell their steps apart.
struct Origin {
  std::string model;  ///< A run's id, or the weights of any other model. An added adapter is part of it.
  int64_t step = 0;
  std::string checkpoint_mark, metrics_mark;

  explicit Origin(const std::string& text) {
    std::istringstream(text) >> model >> step >> checkpoint_mark >> metrics_mark;
  }
};

std::string checkpoint_mark(const Manifest& manifest) {
  std::string sums;
  for (const Manifest::File& file : manifest.files) sums += file.checksum;
  return checksum(as_bytes(sums));
}

/// What a step measured depends on every step before it, and outlasts its checkpoint.
std::string metrics_mark(const fs::path& run, int64_t step) {
  try {
    for (const StepMetrics& each : read_metrics(run)) {
      if (each.step == step)
        return checksum(as_bytes(fmt::format("{} {} {}", each.loss, each.grad_norm, each.lr)));
    }
  } catch (const InputError& error) {
    logging::debug("{}", error.what());
  }
  return kUnknownMark;
}

/// None unless the run has that checkpoint, intact.
std::optional<std::string> intact_checkpoint_mark(const fs::path& run, int64_t step) {
  try {
    return checkpoint_mark(open_checkpoint(checkpoint_folder(run, step)).manifest);
  } catch (const InputError& error) {
    logging::debug("{}", error.what());
    return {};
  }
}

}  // namespace

std::string origin_of(const ModelSource& source) {
  std::string model = source.checkpoint ? source.record.id : base_of(source).fingerprint;
  if (!source.adapter_folder.empty()) model += file_checksum(source.adapter_folder / nn::kPeftWeights);
  model = checksum(as_bytes(model));
  if (!source.checkpoint) return model;
  const Manifest& manifest = source.checkpoint->manifest;
  return fmt::format("{} {} {} {}", model, manifest.step, checkpoint_mark(manifest),
                     metrics_mark(run_folder_of(source.folder), manifest.step));
}

void require_replaceable(const fs::path& folder, const std::string& earlier, const ModelSource& source,
                         const std::string& origin) {
  const auto require = [&](bool condition, const std::string& holds) {
    WG_REQUIRE(condition, "{} holds {}; choose another folder, or give --overwrite", folder.string(), holds);
  };
  const Origin old(earlier), now(origin);
  require(old.model == now.model, "the export of another model");
  if (old.checkpoint_mark == now.checkpoint_mark) return;
  const fs::path run = run_folder_of(source.folder);
  const std::string of_copy =
      fmt::format("step {} of a copy of this run that has gone another way", old.step);
  if (const auto mark = intact_checkpoint_mark(run, old.step))
    return require(mark == old.checkpoint_mark, of_copy);
  require(old.step < now.step,
          fmt::format("step {}, which is later, and of which the run has no intact checkpoint", old.step));
  const std::string mark = metrics_mark(run, old.step);
  require(
      mark != kUnknownMark && old.metrics_mark != kUnknownMark,
      fmt::format("step {}, which this run's checkpoints and metrics cannot show to be its own", old.step));
  require(mark == old.metrics_mark, of_copy);
}

}  // namespace wg::train
