// Optimizer state on disk: one safetensors file per rank. Reading it takes no optimizer, model or
// communicator.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <widegrad/core/safetensors.h>
#include <widegrad/optim/recipe.h>

namespace wg::optim {

/// Follows an int8 moment's name, for the array of its scales.
inline constexpr std::string_view kScaleKindEnd = ".scale";

/// What a file says of a rule.
struct SavedRule {
  std::string name;
  std::vector<std::string> moments;

  bool operator==(const SavedRule&) const = default;
};

/// What every rank's file says about the run.
struct StateHeader {
  Recipe recipe;
  std::string rule;
  std::vector<std::string> moments;
  std::vector<dist::ParameterSpec> parameters;
  int ranks = 1;
  int64_t bucket_elements = dist::kDefaultBucketElements;
  int64_t updates = 0;  ///< Steps applied.
  int64_t skipped_steps = 0;
  int64_t skipped_in_row = 0;
  int64_t steps_at_scale = 0;
  float loss_scale = 1;
  std::vector<SavedRule> group_rules = {};  ///< ParameterSpec::rule counts these from 1.
  int zero = 1;

  /// The layout of the run that saved it.
  dist::Layout layout() const { return {parameters, ranks, bucket_elements, zero > 1}; }
  SavedRule rule_of(const dist::ParameterSpec& parameter) const;
  /// The arrays that a parameter may have: "weight", "master", the moments, and any scales of those.
  std::vector<std::string> kinds(const dist::ParameterSpec& parameter = {}) const;
};

/// As the files hold it.
std::string to_json(const StateHeader& header);

/// Such as "rank-00003.safetensors".
std::string state_file_name(int rank);

/// One rank's part of one of a parameter's arrays.
struct StatePiece {
  std::string parameter;
  std::string kind;
  int64_t first;  ///< In the parameter.
  Tensor values;  ///< Flat, and not empty.
};

/// One rank's state in host memory, which any thread may write while training goes on.
struct StateCopy {
  StateHeader header;
  std::vector<StatePiece> pieces;
};

/// Gives `copies` memory on the CPU for the values of `pieces`, unless they have it.
void reserve_pieces(const std::vector<StatePiece>& pieces, std::vector<StatePiece>& copies);
/// The same, and copies the values.
void copy_pieces(const std::vector<StatePiece>& pieces, std::vector<StatePiece>& copies);

/// Writes the file of one rank atomically, and returns its checksum.
std::string write_state_file(const std::filesystem::path& folder, const StateHeader& header, int rank,
                             const std::vector<StatePiece>& pieces);

/// Maps every rank's file, and refuses the folder unless they agree and hold each element exactly once.
class SavedState {
 public:
  explicit SavedState(const std::filesystem::path& folder);

  const StateHeader& header() const { return header_; }
  const MappedFile& file(size_t rank) const { return files_.at(rank).file(); }
  /// Refuses, by name, a difference from `expected` in parameters, shapes, recipe or rule.
  void require_like(const StateHeader& expected) const;
  /// Refuses files that have changed since they were opened. Call it after read_into().
  void require_unchanged() const;

  /// A parameter at its best precision, in fp32 on the CPU.
  Tensor weight(const std::string& parameter) const;
  /// The same for `count` of its elements from number `first` on, flat.
  Tensor weight(const std::string& parameter, int64_t first, int64_t count) const;
  /// Every parameter, likewise, by name.
  std::map<std::string, Tensor> weights() const;
  /// Fills the contiguous `out` with a parameter's elements from number `first` on. `kind` is "weight",
  /// "master" or another of StateHeader::kinds().
  void read_into(const Tensor& out, const std::string& parameter, const std::string& kind,
                 int64_t first = 0) const;

 private:
  struct Part {
    size_t file;
    std::string key;
    int64_t count;
  };
  /// One kind of one parameter: its parts, by first element.
  using Parts = std::map<int64_t, Part>;

  void index(size_t file);
  void require_complete() const;

  std::filesystem::path folder_;
  StateHeader header_;
  std::vector<SafetensorsReader> files_;
  std::map<std::pair<std::string, std::string>, Parts> parts_;
};

}  // namespace wg::optim
