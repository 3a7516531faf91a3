// Tokenizes a run's sources, and divides their tokens into those to train on and those held out. Internal.
#pragma once

#include <widegrad/apps/data/rows.h>
#include <widegrad/apps/data/source_files.h>
#include <widegrad/apps/data/sources.h>

namespace wg::data {

struct SplitCorpus {
  /// What becomes one data set: a weighted source, or all the sources if they have no weights.
  struct Part {
    std::string name;
    int64_t tokens = 0;  ///< With those that are held out.
    std::vector<Portion> portions = {};
    /// Leaving out the tokens after the last whole window would cost a small source much of its data. This is
    /// the name of the part's last source, if that is small.
    std::optional<std::string> small_source = {};
  };

  std::shared_ptr<const Corpus> corpus;
  std::vector<Part> parts = {};
  std::vector<Portion> held_out = {};
  std::vector<SourceSummary> summaries = {};
  bool packs = false;  ///< Whether the rows are of records, and not a stream.
};

/// `name` stands for all the sources. If it `holds_out`, it takes the last tenth of each.
SplitCorpus split_sources(const std::string& name, const std::vector<SourceFiles>& sources,
                          const TokenOptions& tokens, const SourceOptions& options, bool holds_out);

}  // namespace wg::data
