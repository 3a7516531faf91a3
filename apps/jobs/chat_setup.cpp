#include <fmt/ranges.h>

#include <widegrad/apps/data/chat/templates.h>
#include <widegrad/apps/jobs/chat_setup.h>
#include <widegrad/core/text.h>

namespace wg::train {
namespace {

Json chosen_chat_format(const std::string& choice) {
  if (std::optional<Json> format = data::built_in_chat_format(choice)) return *format;
  WG_REQUIRE(path_exists(choice), "--chat-format {}: there is no such file or format. The formats are {}",
             choice, fmt::to_string(fmt::join(data::chat_format_names(), ", ")));
  WG_REQUIRE(
      !choice.ends_with(".jinja"),
      "--chat-format {}: templates are not interpreted; describe the format in JSON, as docs/chats.md shows",
      choice);
  return Json::read(choice);
}

/// With the texts that a template gets as bos_token and eos_token.
data::ChatFormat chat_format_for(const TokenizerSource& source, const Json& format) {
  const data::Tokenizer& tokenizer = source.tokenizer;
  const Json config = Json::parse(tokenizer.files().at("tokenizer_config.json"), "tokenizer_config.json");
  const auto token = [&](const char* key, std::optional<int32_t> id, const char* otherwise) -> std::string {
    if (config.has(key))
      return config[key].is_object() ? config[key].get<std::string>("content") : config.get<std::string>(key);
    return id ? tokenizer.spelling(*id) : otherwise;
  };
  return data::ChatFormat::from_json(format, token("bos_token", tokenizer.begin_of_text(), ""),
                                     token("eos_token", tokenizer.end_of_text(), "</s>"));
}

}  // namespace

std::shared_ptr<const data::ChatFormat> set_up_chat(TokenizerSource& source, const std::string& choice) {
  const std::optional<std::string> jinja = source.chat_template();
  const std::optional<Json> matched = jinja ? data::chat_format_of(*jinja) : std::nullopt;
  if (choice.empty() && !matched) return nullptr;
  const data::ChatFormat format =
      chat_format_for(source, choice.empty() ? *matched : chosen_chat_format(choice));
  const data::Tokenizer& tokenizer = source.tokenizer;
  const bool can_end = tokenizer.special_token(format.end_of_turn) && !tokenizer.splits_special_tokens();
  if (choice.empty() && !can_end) return nullptr;

  ChatSetup setup = {.end_of_turn = format.end_of_turn};
  const bool own = matched && chat_format_for(source, *matched).to_json().dump() == format.to_json().dump();
  if (!own) setup.chat_template = data::chat_template_of(format);
  if (!own || !can_end) {
    setup.special_tokens = format.special_tokens;
    setup.special_tokens.push_back(format.end_of_turn);
  }
  for (const std::string& token : setup.special_tokens) {
    WG_REQUIRE(
        tokenizer.special_token(token) || tokenizer.encode(token, data::Place::inside).size() > 1,
        "--chat-format {}: {} is ordinary text, whose ids would change everywhere if it became a special "
        "token; use {{eos}}, or a mark such as <|end|>",
        choice, excerpt(Json(token).dump()));
  }
  source = source.with_chat(setup);
  return std::make_shared<data::ChatFormat>(format);
}

std::shared_ptr<const data::ChatFormat> set_up_chat(ModelSource& model, TokenizerSource& source,
                                                    const std::string& choice) {
  const int64_t before = source.tokenizer.vocab_size();
  std::shared_ptr<const data::ChatFormat> format = set_up_chat(source, choice);
  if (source.tokenizer.vocab_size() == before) return format;
  model.grow_vocabulary(source.tokenizer.vocab_size());
  // An embedding may have had rows to spare, which mean nothing yet.
  model.train_token_tables();
  return format;
}

}  // namespace wg::train
