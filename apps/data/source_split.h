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
    /// Its name, and its tenth or, where nothing is held out, all its tokens.
    std::pair<std::string, int64_t> last_source = {};

    /// Leaving out the tokens after the last whole window would cost a small source much of its data.
    bool ends_small(int64_t seq_len) const { return last_source.second <= seq_len; }
  };

  std::shared_ptr<const Corpus> corpus;
  std::vector<Part> parts = {};
  std::vector<Portion> held_out = {};
  std::vector<SourceSummary> summaries = {};
  bool packs = false;   ///< Whether the rows are of records, and not a stream.
  int64_t seq_len = 0;  ///< Less than was asked for, if SourceOptions::least_rows needs that.
};

/// `name` stands for all the sources. If it `holds_out`, it takes what the options say of each.
SplitCorpus split_sources(const std::string& name, const std::vector<SourceFiles>& named,
                          const TokenOptions& tokens, SourceOptions options, bool holds_out);

}  // namespace wg::data
