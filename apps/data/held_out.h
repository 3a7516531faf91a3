// Which of the sources' tokens are held out. Internal.
#pragma once

#include <widegrad/apps/data/rows.h>
#include <widegrad/apps/data/sources.h>

namespace wg::data {

struct Source {
  std::vector<Portion> files;
  bool of_records;  ///< Its files are, whether they are packed or joined.
};

/// For each source, the ranges that are held out, in order. Saved runs depend on the rule.
std::vector<std::vector<TokenRange>> hold_out(const Corpus& corpus, const std::vector<Source>& sources,
                                              const HeldOut& rule);

}  // namespace wg::data
