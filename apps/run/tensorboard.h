// TensorBoard's event files, for scalars. Internal.
#pragma once

#include <widegrad/apps/run/append_file.h>
#include <widegrad/apps/run/metrics.h>

namespace wg::train {

class EventFile {
 public:
  /// Starts a new file in `folder`, which tells TensorBoard to forget what older ones hold from `first_step`
  /// on.
  EventFile(const std::filesystem::path& folder, int64_t first_step);

  /// One scalar for each of the step's values, tagged with its key in metrics.jsonl.
  void record(const StepMetrics& metrics);

 private:
  void write_event(int64_t step, const std::string& payload);

  AppendFile file_;
};

}  // namespace wg::train
