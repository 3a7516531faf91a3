// The pre_tokenizer of tokenizer.json: it cuts text into the words that BPE merges within. Internal.
#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include <widegrad/apps/text/word_patterns.h>
#include <widegrad/core/json.h>

namespace wg::data {

class WordSplitter {
 public:
  using Emit = std::function<void(std::string_view word)>;

  /// Takes Digits and Split steps, and then ByteLevel. Refuses others, and patterns it does not know, by
  /// name.
  explicit WordSplitter(const Json& pre_tokenizer);

  /// `text` is valid UTF-8.
  void split(std::string_view text, const Emit& emit) const { split(text, 0, emit); }
  /// True when the two sides of offset `at`, which is inside `text`, split apart as they do together.
  bool can_cut(std::string_view text, size_t at) const;

 private:
  class Pattern;
  /// Without a pattern, the step puts a space before a piece that lacks one.
  using Step = std::shared_ptr<const Pattern>;

  void read_step(const Json& step);
  void add_word_pattern(std::string_view pattern);
  void split(std::string_view text, size_t step, const Emit& emit) const;

  std::vector<Step> steps_;
  bool byte_level_ = false, prefix_space_ = false;
  bool gpt2_words_ = false, llama_words_ = false;
};

}  // namespace wg::data
