// What a run remembers of its job, as Manifest::job. Internal.
#pragma once

#include <widegrad/apps/data/sources.h>
#include <widegrad/apps/jobs/job.h>

namespace wg::train {

/// How a run has divided its data. It is settled at the start, and no flag changes it afterwards.
struct Division {
  data::HeldOut held_out = {};
  int64_t least_rows = 0;

  bool operator==(const Division&) const = default;
};

/// A job with what its run remembers.
struct RecalledJob {
  /// From the newest checkpoint of `out`, else that of `from`, else from how `out` began.
  explicit RecalledJob(Job asked);

  Job job;
  Facts facts;                       ///< All that was on record.
  std::optional<Division> division;  ///< None for a new run.
  bool branches = false;             ///< It goes on from `from`, and has no checkpoint of its own.
  bool names_data = false;           ///< It said something about its data.
  bool is_own_model = false;         ///< Its model is the checkpoint that it goes on from.
};

/// For the run to record. What the job does not say stays as it was. Defaults are among them if it is
/// `settled`.
Facts job_facts(const RecalledJob& recalled, bool settled);

/// The fact that holds the checkpoint which a companion was.
std::string companion_fact(size_t number);
/// Where the model is that a DPO run in full began as.
inline constexpr const char* kReferenceFact = "reference";
/// The path in such a fact, which may have moved with the run. Empty if there is none.
std::filesystem::path recorded_path(const Facts& facts, const char* key, const std::filesystem::path& run);
/// It is there if the run's token files were made with a tokenizer that the run was not given.
inline constexpr const char* kUnknownTokenizerFact = "unknown-tokenizer";

/// How the settings that decide a run's losses differ from those on record, its length aside. Empty if they
/// do not.
std::string changed_settings(const RecalledJob& settled);

/// Gives the job its run's way to read data, where it names none.
void recall_reading(Job& job, const Facts& facts);

}  // namespace wg::train
