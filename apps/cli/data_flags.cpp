#include <widegrad/apps/cli/data_flags.h>
#include <widegrad/apps/jobs/chat_setup.h>
#include <widegrad/nn/hugging_face.h>

namespace wg::cli {

void DataFlags::declare(Flags& flags) {
  flags.add("--format NAME", options_.format, "The data's format, where a file's name does not say",
            one_of({"text", "jsonl", "json", "csv", "parquet"}));
  flags.add("--text-field NAME", options_.text_field, "The key or column that holds a record's text");
  flags.add("--prompt-field NAME", options_.prompt_field, "The one that holds its prompt");
  flags.add("--completion-field NAME", options_.completion_field, "The one that holds its completion");
  flags.add("--messages-field NAME", options_.messages_field, "The one that holds its conversation");
  flags.add("--chat-format NAME|FILE", chat_format_, kChatFormatHelp);
  flags.add("--skip-bad-records", options_.skip_bad_records,
            "Go on past records that cannot be used, and say how many and where");
}

void DataFlags::set_up_chat(train::ModelSource& model, train::TokenizerSource& tokenizer) {
  options_.chat = train::set_up_chat(model, tokenizer, chat_format_);
  options_.prefers_chats = has_chat_format();
}

data::Tokenizer DataFlags::load_tokenizer(const std::optional<std::filesystem::path>& path) {
  train::TokenizerSource source = {train::load_tokenizer(path.value_or("bytes"), data::Rules::current)};
  if (!source.tokenizer.is_bytes())
    source.folder = is_directory(*path) ? nn::resolve_hf_folder(*path) : absolute(*path).parent_path();
  options_.chat = train::set_up_chat(source, chat_format_);
  options_.prefers_chats = has_chat_format();
  return source.tokenizer;
}

data::ReadOptions DataFlags::options() const {
  WG_REQUIRE(options_.messages_field.empty() ||
                 (options_.text_field + options_.prompt_field + options_.completion_field).empty(),
             "--messages-field goes with no other field flag");
  WG_REQUIRE(options_.text_field.empty() || (options_.prompt_field + options_.completion_field).empty(),
             "give either --text-field, or --prompt-field and --completion-field");
  const auto key = [](const std::string& given, const char* usual) { return given.empty() ? usual : given; };
  WG_REQUIRE(key(options_.prompt_field, "prompt") != key(options_.completion_field, "completion"),
             "--prompt-field and --completion-field name the same key; for a single key, give --text-field");
  return options_;
}

}  // namespace wg::cli
