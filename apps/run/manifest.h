// manifest.json: what a checkpoint holds, and what it takes to go on from it. README.md here has the
// format.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <widegrad/core/json.h>

namespace wg::train {

inline constexpr int64_t kCheckpointVersion = 1;
inline constexpr int64_t kMaxManifestBytes = 16'000'000;

/// A later release wrote this file. That is not damage, so nothing falls back past it.
class UnknownVersion : public InputError {
 public:
  using InputError::InputError;
};

/// Named values that a checkpoint keeps, such as {"layers", "12"}.
using Facts = std::map<std::string, std::string>;

/// Empty if the object has no such section.
Facts facts_in(const Json& object, const char* section);

struct Manifest {
  struct File {
    std::string name;
    int64_t bytes = 0;
    std::string checksum;
  };

  int64_t step = 0;
  int64_t position = 0;     ///< Examples taken from the seeded order so far.
  std::vector<File> files;  ///< One per rank, in order.

  // A run resumes only with the same values of these four.
  Facts model, data, validation;
  Facts fixed;  ///< The seed, the precision and the optimizer.

  Facts settings;      ///< These may change on a resume, and change the result.
  Facts layout;        ///< These may change too, and change only the order of sums.
  std::string tuning;  ///< From kernels::export_tuning().

  std::optional<File> buffers;  ///< If the model has named buffers.

  Facts job = {};         ///< What a job needs to go on with nothing else given.
  Facts loss_watch = {};  ///< See LossWatch.
  /// False for a run in fp8 that began with each operand's exact peak, and so goes on with that.
  bool fp8_bounds = false;
};

inline constexpr std::pair<const char*, Facts Manifest::*> kManifestSections[] = {
    {"model", &Manifest::model}, {"data", &Manifest::data},         {"validation", &Manifest::validation},
    {"fixed", &Manifest::fixed}, {"settings", &Manifest::settings}, {"layout", &Manifest::layout}};

std::string to_json(const Manifest& manifest);

/// Refuses text that is malformed or does not match its own checksum. `source` names it in errors.
Manifest parse_manifest(std::string_view text, const std::string& source = "manifest.json");

/// Throws UnknownVersion unless this release reads that version.
void require_known_version(int64_t version, std::string_view source);

}  // namespace wg::train
