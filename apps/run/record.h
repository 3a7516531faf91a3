// What a run records of itself, as types. This is the one place that knows the names under which a manifest
// holds it: README.md here lists them.
#pragma once

#include <widegrad/apps/data/packing.h>
#include <widegrad/apps/run/manifest.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/lora.h>

namespace wg::train {

/// The frozen model under a LoRA run's adapter. Its checkpoints do not hold it.
struct LoraBase {
  /// Of every stored weight. For a base without any, it names the seed.
  std::string fingerprint;
  std::filesystem::path folder = {}, folder_from_run = {};  ///< Empty for a base that is drawn.

  static LoraBase drawn_from(uint64_t seed);
  /// None for a base with stored weights.
  std::optional<uint64_t> seed() const;
};

struct LoraRecord {
  nn::LoraConfig config;
  LoraBase base;
};

/// A program's own Trainer leaves most of it empty.
struct RunRecord {
  static constexpr const char* kRandomWeights = "random";

  std::string id = {};               ///< Drawn when the run's folder was made, and kept there.
  std::string tokenizer = {};        ///< Its fingerprint. Empty for bytes.
  std::string initial_weights = {};  ///< kRandomWeights, or a fingerprint of trained ones.
  std::optional<int64_t> seq_len = {};
  /// For a model that was made from random weights, in any number of runs: the longest sequence it has seen.
  std::optional<int64_t> known_positions = {};
  std::optional<data::Packing> packing = {};
  std::optional<LoraRecord> lora = {};
  /// Its text may have been read by release 0.1's first rules, which took tokenizer.json alone.
  bool first_rules = false;
};

/// `manifest` has been through migrate(), and `source` names it in errors. The id is left to the caller.
RunRecord read_record(const Manifest& manifest, const std::string& source);
/// Adds to a manifest's sections what a Trainer does not record by itself.
void write_record(const RunRecord& record, Facts& model, Facts& settings, Facts& layout);

inline constexpr const char *kTokenizerFact = "tokenizer", *kInitialWeightsFact = "initial_weights";
/// "none", or the layers that a program has put in place of its architecture's.
inline constexpr const char *kCustomLayersFact = "architecture.custom_layers", *kNoCustomLayers = "none";
inline constexpr const char *kDataRulesSetting = "data-rules", *kFirstDataRules = "1",
                            *kSecondDataRules = "2", *kDataRules = "3";
/// Among a job's facts, if it trains on chats: the token that ends their answers. Empty for that of the run's
/// own format.
inline constexpr const char* kEndOfTurnFact = "end-of-turn";

/// The architecture's name, and each key of its config.
Facts spec_facts(const nn::ModelSpec& spec);
/// The model that such facts describe, if this program has its architecture. Keys that a program has added
/// under the architecture's name are passed over.
std::optional<nn::ModelSpec> find_spec(Facts model, const std::string& source);
/// The same for a model that is to be built. Refuses one that this program cannot build.
nn::ModelSpec require_spec(const Facts& model, const std::string& source);

}  // namespace wg::train
