#include <algorithm>
#include <set>

#include <widegrad/apps/text/tokenizer_versions.h>
#include <widegrad/apps/text/word_patterns.h>
#include <widegrad/core/text.h>

namespace wg::data {
namespace {

constexpr std::array kKeysOfVersion2 = {
    "version",          "truncation",    "padding",        "added_tokens", "role_to_token", "normalizer",
    "piece_normalizer", "pre_tokenizer", "post_processor", "decoder",      "model"};

/// A step with its pattern as plain text, and with the fields that version 2.0 may leave out.
Json older_step(const Json& step) {
  JsonFields fields = fields_of(step);
  if (step.has("pattern") && step["pattern"].has("Regex")) {
    // The patterns that are supported mean the same in both.
    const Json regex = step["pattern"]["Regex"];
    if (const auto syntax = regex.get<std::string>("syntax");
        syntax != "oniguruma" && syntax != "fancy_regex")
      regex["syntax"].reject("must be oniguruma or fancy_regex");
    fields["pattern"] = Json::object({{"Regex", regex.get<std::string>("pattern")}});
  }
  if (is_step(step, "Split")) fields.insert({{"behavior", "Isolated"}, {"invert", false}});
  if (is_step(step, "Digits")) fields.emplace("individual_digits", false);
  if (is_step(step, "ByteLevel")) fields.insert({{"add_prefix_space", true}, {"trim_offsets", true}});
  if (is_step(step, "Sequence") && step.has("decoders")) {
    std::vector<Json> inner = step["decoders"].elements();
    std::ranges::transform(inner, inner.begin(), older_step);
    fields["decoders"] = inner;
  }
  return fields;
}

bool is_split(const Json& step, const char* kind, std::string_view pattern, std::string_view behavior) {
  return is_step(step, "Split") && step["pattern"].get<std::string>(kind, "") == pattern &&
         step.get<std::string>("behavior") == behavior && !step.get<bool>("invert");
}

/// In version 1.0, ByteLevel and Metaspace each stand for a piece_normalizer and a Split.
Json older_pre_tokenizer(const Json& root) {
  std::vector<Json> steps;
  for (const Json& step : pre_tokenizer_steps(root)) {
    if (is_step(step, "ByteLevel") || is_step(step, "Metaspace"))
      step["type"].reject(fmt::format("is {}, which only version 1.0 has here", step["type"].dump()));
    steps.push_back(older_step(step));
  }
  const bool of_bytes = root["model"].get<bool>("byte_level"), has_piece = root.has("piece_normalizer");
  if (!of_bytes && !has_piece) return pre_tokenizer_of(steps);

  const Json piece = has_piece ? root["piece_normalizer"] : Json();
  if (has_piece && !is_step(piece, of_bytes ? "PrefixSpace" : "Metaspace")) {
    piece.reject(fmt::format("is {}; only PrefixSpace is supported with byte_level, and Metaspace without",
                             excerpt(piece["type"].dump())));
  }
  const bool splits =
      !steps.empty() &&
      (of_bytes ? is_split(steps.back(), "Regex", kGpt2Words, "Isolated")
                : is_split(steps.back(), "String", piece.get<std::string>("replacement"), "MergedWithNext"));
  if (splits) steps.pop_back();
  if (has_piece && !steps.empty()) {
    root["pre_tokenizer"].reject(fmt::format("is not supported after {}; only a Split {} is",
                                             piece.get<std::string>("type"),
                                             of_bytes ? "with GPT-2's pattern" : "before each mark"));
  }
  if (of_bytes) {
    steps.push_back(Json::object({{"type", "ByteLevel"},
                                  {"add_prefix_space", has_piece},
                                  {"trim_offsets", true},
                                  {"use_regex", splits}}));
    return pre_tokenizer_of(steps);
  }
  if (piece.get<std::string>("whitespace_match") != "only_space")
    piece["whitespace_match"].reject("must be only_space; no other is supported");
  return Json::object({{"type", "Metaspace"},
                       {"replacement", piece["replacement"]},
                       {"prepend_scheme", piece["prepend"]},
                       {"split", splits}});
}

std::string token_with(const Json& id, const Json& root) {
  const auto wanted = id.as<int64_t>();
  for (const Json& token : added_tokens_of(root)) {
    if (token.get<int64_t>("id") == wanted) return token.get<std::string>("content");
  }
  for (const auto& [token, value] : root["model"]["vocab"].members()) {
    if (value.as<int64_t>() == wanted) return token;
  }
  id.reject(fmt::format("is {}, which is no token's id", wanted));
}

/// In version 1.0 a template names its tokens, and a table gives their ids.
Json older_post_processor(const Json& root) {
  // Each id may take a search of the vocabulary.
  constexpr size_t kMaxItems = 16;
  const Json processor = root["post_processor"];
  if (!is_step(processor, "TemplateProcessing"))
    processor.reject(
        fmt::format("is {}; version 2.0 has only TemplateProcessing", excerpt(processor["type"].dump())));
  JsonFields fields = {{"type", "TemplateProcessing"}}, table;
  for (const char* key : {"single", "pair"}) {
    std::vector<Json> items;
    for (const Json& item : processor[key].elements()) {
      const auto add = [&](const char* kind, const std::string& name) {
        if (items.size() == kMaxItems)
          processor[key].reject(fmt::format("is over the limit of {} items", kMaxItems));
        items.push_back(Json::object(
            {{kind, Json::object({{"id", name}, {"type_id", item.get<int64_t>("type_id", 0)}})}}));
      };
      if (item.has("seq") == item.has("ids")) item.reject("must have either seq or ids");
      if (item.has("seq")) {
        add("Sequence", item.get<std::string>("seq"));
        continue;
      }
      for (const Json& id : item["ids"].elements()) {
        const std::string token = token_with(id, root);
        table[token] = Json::object(
            {{"id", token}, {"ids", std::vector{id.as<int64_t>()}}, {"tokens", std::vector{token}}});
        add("SpecialToken", token);
      }
    }
    fields[key] = items;
  }
  fields["special_tokens"] = table;
  return fields;
}

Json without(const Json& object, const char* key) {
  Json::Members members = object.members();
  std::erase_if(members, [&](const auto& member) { return member.first == key; });
  return Json::object(members);
}

}  // namespace

bool is_version_2(const Json& root) {
  const auto version = root.get<std::string>("version", "1.0");
  if (version != "1.0" && version != "2.0")
    root["version"].reject(fmt::format("is \"{}\"; only 1.0 and 2.0 are supported", excerpt(version)));
  return version == "2.0";
}

Json as_version_1(const Json& root) {
  JsonFields fields = fields_of(root);
  for (const auto& [key, value] : fields) {
    if (std::ranges::count(kKeysOfVersion2, key) == 0) value.reject("is not a known part of version 2.0");
  }
  fields.erase("piece_normalizer");
  fields.erase("role_to_token");
  fields["version"] = "1.0";
  fields["pre_tokenizer"] = older_pre_tokenizer(root);
  fields["model"] = without(root["model"], "byte_level");
  if (root.has("post_processor")) fields["post_processor"] = older_post_processor(root);
  if (root.has("decoder")) fields["decoder"] = older_step(root["decoder"]);
  std::vector<Json> added = added_tokens_of(root);
  for (Json& token : added) token = without(token, "control");  // a label, which changes no id
  fields["added_tokens"] = added;
  return fields;
}

JsonFields token_roles(const Json& root) {
  if (!root.has("role_to_token")) return {};
  std::set<std::string> added;
  for (const Json& token : added_tokens_of(root)) added.insert(token.get<std::string>("content"));
  JsonFields roles;
  // To name any other token in the settings would add it, and so change the ids.
  for (const auto& [role, token] : root["role_to_token"].members()) {
    if (role.ends_with("_token") && added.contains(token.as<std::string>())) roles[role] = token;
  }
  return roles;
}

}  // namespace wg::data
