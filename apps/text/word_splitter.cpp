#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <widegrad/apps/text/unicode.h>
#include <widegrad/apps/text/word_splitter.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

constexpr size_t kMaxSplitSteps = 16;

}  // namespace

class WordSplitter::Pattern {
 public:
  explicit Pattern(std::string_view pattern) {
    const std::string source = spell_out_classes(pattern);
    int error = 0;
    size_t offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                              PCRE2_UTF | PCRE2_UCP | PCRE2_ANCHORED, &error, &offset, nullptr));
    WG_ENSURE(code_ && context_,
              "PCRE2 cannot compile the tokenizer's pattern (error {}); it needs Unicode support", error);
    // The default limit guards against runaway patterns, but a long run of spaces reaches it too.
    pcre2_set_match_limit(context_.get(), UINT32_MAX);
    match_ = pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE) == 0 ? pcre2_jit_match : pcre2_match;
  }

  /// The length of the match that starts `text`.
  size_t match(std::string_view text) const {
    thread_local const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> found(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    const int result = match_(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0,
                              PCRE2_NO_UTF_CHECK, found.get(), context_.get());
    WG_ENSURE(result > 0, "PCRE2 failed with error {} on \"{}\"", result, excerpt(text));
    return pcre2_get_ovector_pointer(found.get())[1];
  }

 private:
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code_{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
  decltype(&pcre2_match) match_;
};

WordSplitter::WordSplitter(const Json& pre_tokenizer) {
  read_step(pre_tokenizer);
  if (!byte_level_) pre_tokenizer.reject("has no ByteLevel step; only byte-level BPE is supported");
}

void WordSplitter::read_step(const Json& step) {
  const auto type = step.get<std::string>("type");
  if (byte_level_) step.reject("comes after ByteLevel, which is not supported");
  if (steps_.size() >= kMaxSplitSteps)
    step.reject(fmt::format("is past the limit of {} steps", kMaxSplitSteps));
  if (type == "Sequence") {
    for (const Json& inner : step["pretokenizers"].elements()) read_step(inner);
  } else if (type == "Digits") {
    const bool individual = step.get<bool>("individual_digits", false);
    steps_.push_back(std::make_shared<Pattern>(individual ? R"(\d|[^\d]+)" : R"(\d+|[^\d]+)"));
  } else if (type == "Split") {
    const Json pattern = step["pattern"];
    if (!pattern.has("Regex")) pattern.reject("is not a Regex, which is not supported before ByteLevel");
    const auto regex = pattern.get<std::string>("Regex");
    if (const std::optional<size_t> at = first_unknown_part(regex)) {
      pattern.reject(
          fmt::format("is not supported: it departs from the known patterns at {}",
                      *at == regex.size() ? "its end" : excerpt(Json(regex.substr(*at)).dump(), 200)));
    }
    // The matches cover the text, so removing what lies between them is the same as isolating them.
    const auto behavior = step.get<std::string>("behavior");
    if (behavior != "Isolated" && !(behavior == "Removed" && step.get<bool>("invert", false))) {
      step["behavior"].reject(fmt::format("is {}, which is not supported", excerpt(behavior)));
    }
    add_word_pattern(regex);
  } else if (type == "ByteLevel") {
    byte_level_ = true;
    prefix_space_ = step.get<bool>("add_prefix_space");
    if (prefix_space_) steps_.emplace_back();
    if (step.get<bool>("use_regex", true)) add_word_pattern(kGpt2Words);
  } else {
    step.reject(fmt::format("is \"{}\"; only byte-level BPE is supported, with Digits, Split and ByteLevel",
                            excerpt(type)));
  }
}

void WordSplitter::add_word_pattern(std::string_view pattern) {
  steps_.push_back(std::make_shared<Pattern>(pattern));
  (pattern == kGpt2Words ? gpt2_words_ : llama_words_) = true;
}

void WordSplitter::split(std::string_view text, size_t step, const Emit& emit) const {
  if (step == steps_.size()) return emit(text);
  if (!steps_[step]) {
    if (text.starts_with(' ')) return split(text, step + 1, emit);
    return split(fmt::format(" {}", text), step + 1, emit);
  }
  while (!text.empty()) {
    const size_t length = steps_[step]->match(text);
    split(text.substr(0, length), step + 1, emit);
    text.remove_prefix(length);
  }
}

// Under every pattern, a word ends where a space follows a character that is not white space. Text without
// spaces needs line ends as well: GPT-2 ends a word before them, and the others after them, though some take
// a slash along.
bool WordSplitter::can_cut(std::string_view text, size_t at) const {
  if (text[at] == ' ' && (gpt2_words_ || llama_words_)) {
    return trailing_space(text.substr(0, at)) == 0;
  }
  if (prefix_space_ || gpt2_words_ == llama_words_) return false;
  if (gpt2_words_) return (text[at] == '\n' || text[at] == '\r') && trailing_space(text.substr(0, at)) == 0;
  return text[at - 1] == '\n' && text[at] != '/' && leading_space(text.substr(at)) == 0;
}

}  // namespace wg::data
