#include <algorithm>
#include <utility>

#include <widegrad/apps/text/added_tokens.h>
#include <widegrad/apps/text/bpe.h>
#include <widegrad/apps/text/parallel.h>
#include <widegrad/apps/text/space_marks.h>
#include <widegrad/apps/text/tokenizer.h>
#include <widegrad/apps/text/tokenizer_settings.h>
#include <widegrad/apps/text/tokenizer_versions.h>
#include <widegrad/apps/text/unicode.h>
#include <widegrad/apps/text/word_splitter.h>
#include <widegrad/core/file.h>
#include <widegrad/core/text.h>
#include <widegrad/nn/hugging_face.h>

namespace wg::data {
namespace {

constexpr size_t kMaxAddedTokens = size_t{1} << 17;
constexpr const char* kOtherTemplates = "additional_chat_templates/";

void require_bpe(const Json& model) {
  // Old files leave the type out.
  const auto type = model.get<std::string>("type", model.has("merges")         ? "BPE"
                                                   : model["vocab"].is_array() ? "Unigram"
                                                                               : "WordPiece");
  if (type != "BPE") model.reject(fmt::format("is \"{}\"; only BPE is supported", excerpt(type)));
}

/// Names the kind of a tokenizer that is not supported, before some detail of it is refused instead.
void require_known_bpe(const Json& root) {
  const Json model = root["model"];
  require_bpe(model);
  if (SpaceMarks::are_used(root)) return;
  if (model.get<bool>("byte_fallback", false))
    model["byte_fallback"].reject(
        "is true as in SentencePiece-style BPE, but no step turns spaces into marks");
  if (!root.has("pre_tokenizer"))
    root.reject(
        "has no ByteLevel or Metaspace pre_tokenizer; only byte-level and SentencePiece-style BPE are "
        "supported");
}

bool normalizer_is_nfc(const Json& normalizer) {
  const auto type = normalizer.get<std::string>("type");
  if (type == "NFC") return true;
  if (type != "Sequence") normalizer.reject(fmt::format("is \"{}\"; only NFC is supported", excerpt(type)));
  return std::ranges::count_if(normalizer["normalizers"].elements(), normalizer_is_nfc) > 0;
}

/// The ids that a post-processor puts around a text.
struct Wrapping {
  std::vector<Json> before, after;
};

void read_wrapping(const Json& processor, Wrapping& ids) {
  const auto type = processor.get<std::string>("type", "");
  if (type == "Sequence") {
    for (const Json& inner : processor["processors"].elements()) read_wrapping(inner, ids);
  } else if (type == "TemplateProcessing") {
    int texts = 0;
    for (const Json& item : processor["single"].elements()) {
      if (item.has("Sequence") == item.has("SpecialToken"))
        item.reject("must be a Sequence or a SpecialToken");
      if (item.has("Sequence")) {
        if (item["Sequence"].get<std::string>("id", "A") != "A") item.reject("must be the sequence A");
        ++texts;
        continue;
      }
      const auto name = item["SpecialToken"].get<std::string>("id");
      std::ranges::copy(processor["special_tokens"][name]["ids"].elements(),
                        std::back_inserter(texts > 0 ? ids.after : ids.before));
    }
    if (texts != 1) processor["single"].reject("must have the text exactly once");
  } else if (type == "RobertaProcessing" || type == "BertProcessing") {
    for (const auto& [key, side] : {std::pair("cls", &ids.before), std::pair("sep", &ids.after)}) {
      const std::vector<Json> token = processor[key].elements();
      if (token.size() != 2) processor[key].reject("must be a token and its id");
      side->push_back(token[1]);
    }
  } else if (type != "ByteLevel") {
    processor.reject(fmt::format("is \"{}\", which is not supported", excerpt(type)));
  }
}

/// A byte-level BPE with no merges, in which each byte's id is its value.
std::string byte_tokenizer_json() {
  Json::Members vocabulary;
  for (int byte = 0; byte < 256; ++byte) vocabulary.emplace_back(byte_spelling(byte), byte);
  const Json level = Json::object(
      {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}, {"use_regex", true}});
  const Json model =
      Json::object({{"type", "BPE"}, {"merges", Json::array({})}, {"vocab", Json::object(vocabulary)}});
  return Json::object({{"version", "1.0"},
                       {"added_tokens", Json::array({})},
                       {"normalizer", nullptr},
                       {"post_processor", nullptr},
                       {"pre_tokenizer", level},
                       {"decoder", level},
                       {"model", model}})
             .line() +
         "\n";
}

}  // namespace

/// The stages of tokenizer.json in their order: added tokens, normalizer, pre-tokenizer, model.
struct Tokenizer::Pipeline {
  Pipeline(const Json& root, bool splits_special)
      : splits_special_tokens(splits_special),
        marks(SpaceMarks::are_used(root) ? std::optional<SpaceMarks>(root) : std::nullopt),
        nfc(!marks && root.has("normalizer") && normalizer_is_nfc(root["normalizer"])),
        words(marks ? std::nullopt : std::optional<WordSplitter>(root["pre_tokenizer"])),
        bpe(root["model"], marks ? Bpe::Alphabet::characters : Bpe::Alphabet::bytes),
        vocab_size(std::ssize(bpe.tokens())) {
    if (root.has("added_tokens")) read_added_tokens(root["added_tokens"]);
  }

  /// Call it once end_of_text is known.
  void read_post_processor(const Json& processor) {
    Wrapping ids;
    read_wrapping(processor, ids);
    if (!ids.before.empty()) begin_of_text = ids.before[0].as_integer(0, vocab_size - 1);
    if (ids.before.size() > 1) processor.reject("puts several tokens before a text; only one is supported");
    if (ids.after.size() > 1 || (ids.after.size() == 1 && ids.after[0].as<int64_t>() != end_of_text))
      processor.reject("puts another token than the eos_token after a text, which is not supported");
  }

  void read_added_tokens(const Json& list) {
    const std::vector<Json> entries = list.elements();
    if (entries.size() > kMaxAddedTokens)
      list.reject(fmt::format("is over the limit of {}", kMaxAddedTokens));
    int64_t next_id = bpe.count();
    for (const Json& entry : entries) {
      const auto content = entry.get<std::string>("content");
      if (content.empty() || content.size() > kMaxAddedTokenBytes) {
        entry["content"].reject(fmt::format("must have 1 to {} bytes", kMaxAddedTokenBytes));
      }
      if (entry.get<bool>("single_word", false))
        entry["single_word"].reject("is true, which is not supported");
      // Hugging Face numbers these tokens itself, so a file that says otherwise has two meanings.
      const auto id = static_cast<int32_t>(entry["id"].as_integer(0, kMaxTokenIds - 1));
      const int64_t expected = find(content).value_or(next_id);
      if (id != expected)
        entry["id"].reject(fmt::format("is {}, but Hugging Face would make it {}", id, expected));
      next_id = std::max(next_id, expected + 1);
      vocab_size = std::max(vocab_size, expected + 1);
      added_ids[content] = id;
      added_contents[id] = content;
      if (marks && content.find(kSpaceMark) != content.npos)
        added_spaces[id] = replaced(content, kSpaceMark, " ");
      const bool special = entry.get<bool>("special", false),
                 normalized = entry.get<bool>("normalized", !special);
      added_special[id] = special;
      (normalized ? added_normalized : added_raw)
          .add({normalized ? normalize(content, false) : content, id, entry.get<bool>("lstrip", false),
                entry.get<bool>("rstrip", false), special && splits_special_tokens});
      if (normalized && marks) added_marked.add({mark_spaces(content), id});
    }
  }

  std::optional<int32_t> find(const std::string& token) const {
    const auto added = added_ids.find(token);
    return added != added_ids.end() ? added->second : bpe.find(token);
  }

  /// An added token's text, or another's bytes.
  std::string_view token(int64_t id) const {
    const auto added = added_contents.find(id);
    if (added != added_contents.end()) return added->second;
    return id < std::ssize(bpe.tokens()) ? bpe.tokens()[id] : std::string_view();
  }

  /// Looks where transformers does, the tokenizer's own files first, and then at the usual names.
  std::optional<int32_t> find_end_of_text() const {
    for (const char* name : {kTokenizerConfig, kSpecialTokensMap}) {
      const Json config = parse_file(files, name, folder);
      if (!config.has("eos_token")) continue;
      const Json token =
          config["eos_token"].is_object() ? config["eos_token"]["content"] : config["eos_token"];
      if (const auto id = find(token.as<std::string>())) return id;
    }
    if (const Json config = parse_file(files, "config.json", folder); config.has("eos_token_id")) {
      const Json ids = config["eos_token_id"];
      for (const Json& id : ids.is_array() ? ids.elements() : std::vector{ids}) {
        // A small model's config often keeps the default of a larger vocabulary.
        if (id.as<int64_t>() >= 0 && id.as<int64_t>() < vocab_size) return id.as<int>();
      }
    }
    const auto id = find("<|endoftext|>");
    return id ? id : find(marks ? "</s>" : "<|end_of_text|>");
  }

  std::string normalize(std::string_view piece, bool continues) const {
    return marks ? marks->normalize(piece, continues) : nfc ? to_nfc(piece) : std::string(piece);
  }

  void encode(std::string_view text, Place place, std::vector<int32_t>& ids, bool guarded = false) const {
    const WordSplitter::Emit merge = [&](std::string_view word) { bpe.encode(word, ids); };
    added_raw.split(text, ids, [&](std::string_view raw) {
      const bool first = raw.data() == text.data();
      const std::string changed = marks || nfc ? normalize(raw, first && place == Place::inside) : "";
      const std::string_view normal = marks || nfc ? changed : raw;
      added_normalized.split(normal, ids, [&](std::string_view plain) {
        const bool starts = first && plain.data() == normal.data();
        const std::string bare = guarded ? without_guards(plain) : "";
        if (guarded) plain = bare;
        words ? words->split(plain, merge)
              : marks->split(plain, starts ? std::optional(place) : std::nullopt, merge);
      });
    });
  }

  /// Nothing splits words here, so a cut lies between two characters that no merge joins.
  bool can_cut_marked(std::string_view text, size_t at) const {
    const std::string_view before = text.substr(0, at), after = text.substr(at),
                           next = first_character(after);
    // An added token may swallow white space.
    if ((after[0] & 0xC0) == 0x80 || trailing_space(before) > 0) return false;
    if (bpe.may_join(last_character(before), next == " " ? kSpaceMark : next) || added_raw.touch(text, at))
      return false;
    if (added_marked.empty()) return true;
    const std::string left = mark_spaces(before.substr(at - std::min(at, kMaxAddedTokenBytes)));
    const std::string nearby = left + mark_spaces(after.substr(0, kMaxAddedTokenBytes + kSpaceMark.size()));
    // Such a token may also begin with the mark that is put before a text.
    return !added_marked.touch(nearby, left.size()) && !added_normalized.touch(nearby, left.size());
  }

  bool can_cut(std::string_view text, size_t at) const {
    if (marks) return can_cut_marked(text, at);
    if (!words->can_cut(text, at) || added_raw.touch(text, at) || added_normalized.touch(text, at))
      return false;
    if (!nfc || added_normalized.empty()) return true;
    // Normalizing could make an added token out of the text nearby, unless that is ASCII.
    const auto nearby = text.substr(at - std::min(at, kMaxAddedTokenBytes), 2 * kMaxAddedTokenBytes + 1);
    return std::ranges::all_of(nearby, [](char byte) { return static_cast<uint8_t>(byte) < 0x80; });
  }

  const bool splits_special_tokens;
  const std::optional<SpaceMarks> marks;  ///< Either these, or `nfc` and `words`.
  const bool nfc;
  const std::optional<WordSplitter> words;
  const Bpe bpe;
  int64_t vocab_size;
  AddedTokens added_raw, added_normalized;
  AddedTokens added_marked;  ///< The normalized ones, with marks for spaces and none before them.
  std::unordered_map<std::string, int32_t> added_ids;
  std::unordered_map<int64_t, std::string> added_contents;
  std::map<int32_t, bool> added_special;
  /// What those with marks stand for, such as Gemma's runs of spaces.
  std::unordered_map<int64_t, std::string> added_spaces;
  std::optional<int32_t> begin_of_text, end_of_text;
  TokenizerFiles files;  ///< Its tokenizer.json has any settings written into it.
  std::filesystem::path folder;
};

std::string without_guards(std::string_view text) {
  std::string bare;
  for (size_t at = 0; (at = text.find(kTextGuard)) != text.npos;) {
    const bool doubled = text.substr(at + kTextGuard.size()).starts_with(kTextGuard);
    bare += text.substr(0, at + (doubled ? kTextGuard.size() : 0));
    text.remove_prefix(at + (doubled ? 2 : 1) * kTextGuard.size());
  }
  return bare.append(text);
}

Tokenizer Tokenizer::load(const std::filesystem::path& path) {
  if (path == "bytes") return {};
  std::error_code ignored;
  const bool is_folder = std::filesystem::is_directory(path, ignored);
  const std::filesystem::path file = is_folder ? nn::resolve_hf_folder(path) / kTokenizerJson : path,
                              folder = file.parent_path();
  WG_REQUIRE(!is_folder || path_exists(file),
             "{}: has no tokenizer.json; download it, or write it with the tokenizer's save_pretrained()",
             folder.string());
  TokenizerFiles files = {{kTokenizerJson, read_text(file, kMaxJsonBytes)}};
  for (const char* name : TokenizerSettings::kFiles) {
    if (path_exists(folder / name)) files[name] = read_text(folder / name, kMaxJsonBytes);
  }
  if (path_exists(folder / kChatTemplateFile))
    files[kChatTemplateFile] = read_file(folder / kChatTemplateFile, kMaxJsonBytes);
  for (const auto& entry : std::filesystem::directory_iterator(folder / kOtherTemplates, ignored)) {
    if (entry.path().extension() == ".jinja")
      files[kOtherTemplates + entry.path().filename().string()] = read_file(entry.path(), kMaxJsonBytes);
  }
  return Tokenizer(std::move(files), file);
}

Tokenizer Tokenizer::parse(TokenizerFiles files, const std::filesystem::path& folder) {
  WG_REQUIRE(files.contains(kTokenizerJson), "{}: has no tokenizer.json", folder.string());
  return Tokenizer(std::move(files), folder / kTokenizerJson);
}

Tokenizer::Tokenizer(TokenizerFiles files, const std::filesystem::path& file) {
  std::string& text = files[kTokenizerJson];
  Json root = Json::parse(text, file.string());
  if (is_version_2(root)) {
    require_bpe(root["model"]);
    if (JsonFields roles = token_roles(root); !roles.empty()) {
      JsonFields config = fields_of(parse_file(files, kTokenizerConfig, file.parent_path()));
      config.merge(roles);
      files[kTokenizerConfig] = Json(config).dump();
    }
    text = as_version_1(root).dump() + "\n";
    root = Json::parse(text, fmt::format("{} as version 1.0", file.string()));
  }
  require_known_bpe(root);
  const TokenizerSettings settings(files, file.parent_path());
  if (const std::optional<Json> changed = settings.apply(root)) {
    text = changed->dump() + "\n";
    root = Json::parse(text, fmt::format("{} with its folder's settings", file.string()));
  }
  const auto pipeline = std::make_shared<Pipeline>(root, settings.splits_special_tokens());
  pipeline->files = std::move(files);
  pipeline->folder = file.parent_path();
  if (const auto named = settings.named_token("eos_token")) pipeline->end_of_text = pipeline->find(*named);
  if (!pipeline->end_of_text) pipeline->end_of_text = pipeline->find_end_of_text();
  if (root.has("post_processor")) pipeline->read_post_processor(root["post_processor"]);
  settings.check_begin(pipeline->begin_of_text.has_value());
  pipeline_ = pipeline;
}

TokenizerFiles Tokenizer::files() const {
  if (is_bytes()) return parse({{kTokenizerJson, byte_tokenizer_json()}}, "").files();
  std::string text = pipeline_->files.at(kTokenizerJson);
  const Json root = Json::parse(text, kTokenizerJson);
  // transformers sets these two at each call, but the tokenizers library would cut and pad every text.
  if (root.has("truncation") || root.has("padding")) {
    JsonFields fields = fields_of(root);
    fields["truncation"] = fields["padding"] = nullptr;
    text = Json(fields).dump() + "\n";
  }
  const Json config = TokenizerSettings(pipeline_->files, pipeline_->folder).neutral_config(root, *this);
  return {{kTokenizerJson, text}, {kTokenizerConfig, config.dump(2) + "\n"}};
}

std::filesystem::path Tokenizer::folder() const {
  return is_bytes() ? "" : pipeline_->folder.empty() ? "." : pipeline_->folder;
}

std::map<std::string, std::string> Tokenizer::chat_templates() const {
  std::map<std::string, std::string> named;
  if (is_bytes()) return named;
  for (const auto& [name, text] : pipeline_->files) {
    if (name == kChatTemplateFile) named["default"] = text;
    if (name.starts_with(kOtherTemplates)) named[std::filesystem::path(name).stem()] = text;
  }
  const Json config = parse_file(pipeline_->files, kTokenizerConfig, pipeline_->folder);
  if (!named.empty() || !config.has("chat_template")) return named;
  const Json value = config["chat_template"];
  if (value.is_object()) {
    for (const auto& [name, text] : value.members()) named[name] = text.as<std::string>();
  } else if (value.is_array()) {
    for (const Json& each : value.elements())
      named[each.get<std::string>("name")] = each.get<std::string>("template");
  } else {
    named["default"] = value.as<std::string>();
  }
  return named;
}

std::optional<std::string> Tokenizer::chat_template() const {
  const std::map<std::string, std::string> named = chat_templates();
  return named.contains("default") ? std::optional(named.at("default")) : std::nullopt;
}

int64_t Tokenizer::vocab_size() const { return is_bytes() ? 256 : pipeline_->vocab_size; }

std::optional<int32_t> Tokenizer::end_of_text() const {
  return is_bytes() ? std::nullopt : pipeline_->end_of_text;
}

std::optional<int32_t> Tokenizer::begin_of_text() const {
  return is_bytes() ? std::nullopt : pipeline_->begin_of_text;
}

std::string Tokenizer::fingerprint() const {
  if (is_bytes()) return "bytes";
  Checksum sum;
  for (int64_t id = 0; id < vocab_size(); ++id) {
    const std::string_view token = pipeline_->token(id);
    const uint64_t length = token.size();
    sum.add(std::as_bytes(std::span(&length, 1)));
    sum.add(as_bytes(token));
  }
  if (splits_special_tokens()) sum.add(as_bytes("split_special_tokens"));
  return sum.hex();
}

std::string Tokenizer::checksum() const {
  if (is_bytes()) return "bytes";
  Checksum sum;
  sum.add(as_bytes(pipeline_->files.at(kTokenizerJson)));
  sum.add(as_bytes(fmt::format("{} {} {}", splits_special_tokens(), begin_of_text().value_or(-1),
                               end_of_text().value_or(-1))));
  return sum.hex();
}

std::optional<int32_t> Tokenizer::special_token(std::string_view text) const {
  if (is_bytes()) return std::nullopt;
  const auto found = pipeline_->added_ids.find(std::string(text));
  return found == pipeline_->added_ids.end() ? std::nullopt : std::optional(found->second);
}

std::map<int32_t, bool> Tokenizer::added_tokens() const {
  return is_bytes() ? std::map<int32_t, bool>() : pipeline_->added_special;
}

std::string Tokenizer::spelling(int32_t id) const {
  if (is_bytes()) return id >= 0 && id < 256 ? byte_spelling(id) : "";
  const auto added = pipeline_->added_contents.find(id);
  return added != pipeline_->added_contents.end() ? added->second : pipeline_->bpe.spelling(id);
}

bool Tokenizer::adds_space() const {
  return !is_bytes() && pipeline_->marks && pipeline_->marks->marks_start();
}

bool Tokenizer::splits_special_tokens() const { return !is_bytes() && pipeline_->splits_special_tokens; }

size_t Tokenizer::next_cut(std::string_view text, size_t from) const {
  while (!is_bytes() && from > 0 && from < text.size() && !pipeline_->can_cut(text, from)) ++from;
  return std::min(from, text.size());
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, Place place) const {
  if (is_bytes()) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
    return {bytes, bytes + text.size()};
  }
  require_utf8(text, "the text to tokenize");
  std::vector<size_t> cuts = {0};
  while (cuts.back() < text.size()) cuts.push_back(next_cut(text, cuts.back() + 2 * kPieceBytes));
  std::vector<int32_t> ids;
  if (cuts.size() <= 2) {
    pipeline_->encode(text, place, ids);
    return ids;
  }
  std::vector<std::vector<int32_t>> pieces(cuts.size() - 1);
  for_each_piece(std::ssize(pieces), [&](int64_t i) {
    pipeline_->encode(text.substr(cuts[i], cuts[i + 1] - cuts[i]), i == 0 ? place : Place::inside, pieces[i]);
  });
  for (const std::vector<int32_t>& piece : pieces) ids.insert(ids.end(), piece.begin(), piece.end());
  return ids;
}

std::vector<int32_t> Tokenizer::encode_guarded(std::string_view text) const {
  if (is_bytes() || text.find(kTextGuard) == text.npos) return encode(without_guards(text));
  require_utf8(text, "the text to tokenize");
  std::vector<int32_t> ids;
  pipeline_->encode(text, Place::start, ids, /*guarded=*/true);
  return ids;
}

std::string_view Tokenizer::token_bytes(int64_t id) const {
  if (id < 0 || id >= vocab_size()) return {};
  if (is_bytes()) {
    static constexpr auto kEveryByte = [] {
      std::array<char, 256> bytes = {};
      for (int i = 0; i < 256; ++i) bytes[i] = static_cast<char>(i);
      return bytes;
    }();
    return {&kEveryByte[id], 1};
  }
  const auto spaces = pipeline_->added_spaces.find(id);
  return spaces != pipeline_->added_spaces.end() ? spaces->second : pipeline_->token(id);
}

std::string Tokenizer::decode(std::span<const int32_t> ids, Place place) const {
  std::string bytes;
  for (const int32_t id : ids) bytes += token_bytes(id);
  if (place == Place::start && adds_space() && bytes.starts_with(' ')) bytes.erase(0, 1);
  return replace_invalid_utf8(bytes);
}

std::string StreamDecoder::push(int64_t id) {
  std::string_view bytes = tokenizer_.token_bytes(id);
  if (!bytes.empty() && std::exchange(place_, Place::inside) == Place::start && tokenizer_.adds_space() &&
      bytes[0] == ' ')
    bytes.remove_prefix(1);
  pending_ += bytes;
  const std::string_view whole = whole_characters(pending_);
  std::string text = replace_invalid_utf8(whole);
  pending_.erase(0, whole.size());
  return text;
}

std::string StreamDecoder::finish() { return replace_invalid_utf8(std::exchange(pending_, {})); }

}  // namespace wg::data
