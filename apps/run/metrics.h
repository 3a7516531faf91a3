// What a training step measured, and metrics.jsonl, which holds one line of it per step.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace wg::train {

using NamedValues = std::map<std::string, double>;

/// With diagnostics, a block's name after this is the named metric of its gradient's norm.
inline constexpr std::string_view kBlockNormStart = "grad_norm/";

/// A value that is NaN or infinite is null in the file, and reads back as NaN.
struct StepMetrics {
  int64_t step = 0;      ///< From 1.
  double loss = 0;       ///< Before the update: the mean over the step's targets, on all ranks.
  double grad_norm = 0;  ///< Before clipping.
  double lr = 0;
  double tokens_per_s = 0;  ///< Over all ranks, without the time spent validating and saving.
  bool skipped = false;     ///< The weights were left alone, because a gradient was not finite.
  std::optional<double> val_loss;
  std::optional<double> loss_scale;       ///< With loss scaling.
  std::optional<double> lost_updates;     ///< With diagnostics: the share of updates that rounding erased.
  std::optional<double> descent_quality;  ///< With diagnostics.
  std::optional<double> mfu;              ///< The share of the device's peak FLOP/s, where that is known.
  /// The mean over the targets of each NAME that log_metric() was given, and as val_NAME, that of validation.
  NamedValues named = {};
  std::optional<double> initial_val_loss = {};  ///< On step 1, if there was a validation before it.
};

/// Refuses a name that is not one line of text, is a key of metrics.jsonl already, or begins with "val_".
void require_metric_name(const std::string& name);

/// The step's floating-point values, by their keys in the file.
std::vector<std::pair<std::string, double>> named_values(const StepMetrics& metrics);

/// One line of metrics.jsonl, without its newline.
std::string to_json(const StepMetrics& metrics);

StepMetrics parse_metrics(std::string_view line, const std::string& source);

/// JSON that reads back as exactly `value`; null if it is not finite.
std::string json_number(double value);

/// Reads a metrics.jsonl, or the one in a run folder. A last line that is still being written is left out.
std::vector<StepMetrics> read_metrics(const std::filesystem::path& path);

/// The finite val_loss of each step that has one, in a run. A line that cannot be read is passed over.
std::map<int64_t, double> validation_losses(const std::filesystem::path& run);

}  // namespace wg::train
