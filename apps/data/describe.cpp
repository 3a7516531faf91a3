#include <algorithm>
#include <set>

#include <fmt/ranges.h>

#include <widegrad/apps/data/corpus.h>
#include <widegrad/apps/data/describe.h>
#include <widegrad/core/json.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

/// Of a longer record, only the start is shown.
constexpr int64_t kShownTokens = 8192;

std::vector<bool> scored_among(const Corpus& corpus, TokenRange range) {
  std::vector<bool> scored(range.size(), true);
  corpus.visit(Mark::prompt, range, [&](TokenRange prompt) {
    const TokenRange own = prompt.within(range);
    std::fill_n(scored.begin() + (own.begin - range.begin), own.size(), false);
  });
  return scored;
}

std::string marked_text(const Corpus& corpus, TokenRange range, const Tokenizer& tokenizer) {
  std::vector<int32_t> ids(range.size());
  corpus.read(range.begin, ids);
  const std::vector<bool> scored = scored_among(corpus, range);
  StreamDecoder decoder(tokenizer, Place::start);
  std::string text;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (scored[i] && (i == 0 || !scored[i - 1])) text += "«";
    text += decoder.push(ids[i]);
    if (scored[i] && (i + 1 == ids.size() || !scored[i + 1])) text += "»";
  }
  return text;
}

std::vector<std::string> first_record_marked(const Corpus& corpus, const Tokenizer& tokenizer) {
  TokenRange shown = {0, 0};
  corpus.visit(Mark::record, {0, 1},
               [&](TokenRange record) { shown.end = std::min(record.end, kShownTokens); });
  std::vector<std::string> texts;
  corpus.visit_sequences(
      shown, [&](TokenRange each) { texts.push_back(marked_text(corpus, each.within(shown), tokenizer)); });
  return texts;
}

}  // namespace

DataDescription describe_data(const std::filesystem::path& path, const Tokenizer& tokenizer,
                              const ReadOptions& options) {
  const std::vector<DataFile> files = find_data_files({path}, {}, options);
  // Without a tokenizer of their own, files of tokens can hold any ids.
  const Corpus corpus(files, tokenizer, tokenizer.is_bytes() ? INT32_MAX : tokenizer.vocab_size(), options);
  DataDescription description = {.files = std::ssize(files),
                                 .tokens = corpus.size(),
                                 .prompt_tokens = corpus.prompt_tokens({0, corpus.size()}),
                                 .documents = 0};
  std::set<std::string> formats;
  for (size_t i = 0; i < files.size(); ++i) {
    description.bytes += files[i].bytes;
    std::optional<int64_t> documents =
        files[i].format == FileFormat::text && corpus.range_of_file(i).size() > 0 ? 1 : 0;
    corpus.visit(Mark::record, corpus.range_of_file(i), [&](TokenRange /*record*/) { ++*documents; });
    const std::optional<TokenFile> tokens =
        files[i].holds_tokens() ? std::optional(open_token_file(files[i])) : std::nullopt;
    if (tokens) documents = tokens->documents;
    formats.insert(tokens ? tokens->format : format_name(files[i]));
    description.documents = description.documents && documents
                                ? std::optional(*description.documents + *documents)
                                : std::nullopt;
  }
  description.format = fmt::to_string(fmt::join(formats, "; "));
  std::vector<int32_t>& ids = description.first_ids;
  ids.resize(std::min<int64_t>(corpus.size(), 64));
  corpus.read(0, ids);
  if (std::ranges::all_of(ids, [&](int32_t id) { return id < tokenizer.vocab_size(); })) {
    // The sample may end inside a character, which the decoder then keeps to itself.
    StreamDecoder decoder(tokenizer);
    std::string& sample = description.sample.emplace();
    for (const int32_t id : ids) sample += decoder.push(id);
  }
  description.first_scored = scored_among(corpus, {0, std::ssize(ids)});
  if (description.prompt_tokens > 0) description.scored = first_record_marked(corpus, tokenizer);
  return description;
}

std::string to_string(const DataDescription& description) {
  std::string text;
  const auto line = [&](std::string_view name, const auto& value) {
    text += fmt::format("{:<15}{}\n", name, value);
  };
  line("format", description.format);
  line("files", description.files);
  line("bytes", description.bytes);
  line("tokens", description.tokens);
  if (description.prompt_tokens > 0) line("prompt tokens", description.prompt_tokens);
  if (description.documents) line("documents", *description.documents);
  line("first ids",
       fmt::to_string(fmt::join(
           std::span(description.first_ids).first(std::min<size_t>(description.first_ids.size(), 16)), " ")));
  line("sample", description.sample ? '"' + excerpt(*description.sample, 400) + '"'
                                    : "(give --tokenizer to decode one)");
  for (const std::string& marked : description.scored) line("scored", '"' + printable(marked) + '"');
  return text;
}

std::string to_json(const DataDescription& description) {
  const auto& [format, files, bytes, tokens, prompt_tokens, documents, first_ids, sample, scored,
               first_scored] = description;
  return Json::object({{"format", format},
                       {"files", files},
                       {"bytes", bytes},
                       {"tokens", tokens},
                       {"prompt_tokens", prompt_tokens},
                       {"documents", documents},
                       {"first_ids", first_ids},
                       {"sample", sample},
                       {"scored", scored},
                       {"first_scored", std::vector<int>(first_scored.begin(), first_scored.end())}})
      .dump();
}

}  // namespace wg::data
