// Where the commands keep tokenized text: on disk, mapped. Internal.
#pragma once

#include <set>

#include <widegrad/apps/data/tokenized_text.h>
#include <widegrad/apps/text/tokenizer_source.h>
#include <widegrad/dist/communicator.h>

namespace wg::train {

/// RUN/tokenized, which rank 0 fills and every rank maps. Its files are named after all that decides their
/// tokens, so other data gets other files, and a run that is then refused has lost nothing. Every rank makes
/// the same calls.
class TextCache : public data::TextStore, wg::detail::Scoped {
 public:
  /// Rank 0 holds the lock on `run`, and tokenizes on that many `threads`.
  TextCache(const std::filesystem::path& run, const TokenizerSource& tokenizer,
            dist::Communicator& communicator, int threads);
  /// Removes what it has written, unless keep() was called.
  ~TextCache() override;

  static bool has_tokens(const std::filesystem::path& run);
  data::TokenizedText tokens_of(const data::TextJob& job) override;
  /// It is kept here too, and the files are read again only once the system says that one has changed.
  std::string checksum_of(const std::vector<data::TokenFile>& files) override;
  /// The run goes ahead with this data, so the tokens of any other are removed.
  void keep();

 private:
  using Stop = std::function<bool()>;
  std::string prepare(const data::TextJob& job, const Stop& stop);
  std::string prepare_checksum(const std::vector<data::TokenFile>& files, const Stop& stop);
  bool is_intact(const data::TextJob& job, const std::string& key) const;
  void remove_files(const std::function<bool(const std::string& name)>& unwanted) const;
  std::filesystem::path ids_file(const std::string& key) const { return folder_ / (key + ".ids"); }
  std::filesystem::path index_file(const std::string& key) const { return folder_ / (key + ".index"); }

  std::filesystem::path folder_;
  std::string tokenizer_;  // its checksum
  dist::Communicator& communicator_;
  int threads_;
  std::set<std::string> used_, written_;
};

/// For a command with no folder that its ranks share. Each rank writes files in the temporary folder, which
/// have no names and so vanish however the process ends.
class TemporaryText : public data::TextStore {
 public:
  explicit TemporaryText(dist::Communicator& communicator) : communicator_(communicator) {}
  data::TokenizedText tokens_of(const data::TextJob& job) override;
  std::string checksum_of(const std::vector<data::TokenFile>& /*files*/) override { return ""; }

 private:
  dist::Communicator& communicator_;
};

}  // namespace wg::train
