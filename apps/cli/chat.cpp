// widegrad chat
#include <cstring>

#include <unistd.h>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/data_flags.h>
#include <widegrad/apps/cli/model_flags.h>
#include <widegrad/apps/cli/prompt.h>
#include <widegrad/apps/data/chat/templates.h>
#include <widegrad/apps/data/readers/records.h>
#include <widegrad/apps/jobs/chat_setup.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::cli {
namespace {

/// The lines of standard input, each as soon as it is there.
class TypedLines {
 public:
  /// The next one that is not blank, or none at the end.
  std::optional<std::string> next() {
    while (true) {
      if (isatty(STDIN_FILENO) != 0 && text_.empty()) std::fputs("> ", stderr);
      size_t end = text_.find('\n');
      for (size_t from = text_.size(); end == text_.npos && reader_.append_to(text_); from = text_.size()) {
        end = text_.find('\n', from);
        WG_REQUIRE(text_.size() <= data::kMaxRecordBytes,
                   "standard input: a line is over the limit of {} bytes",
                   format_count(data::kMaxRecordBytes));
      }
      if (text_.empty()) return std::nullopt;
      std::string line = text_.substr(0, end);
      text_.erase(0, line.size() + 1);
      if (line.ends_with('\r')) line.pop_back();
      require_utf8(line, "standard input", ++number_);
      if (!data::trimmed(line).empty()) return line;
    }
  }

 private:
  static std::string read_some() {
    std::string block(1 << 16, '\0');
    const ssize_t size = read(STDIN_FILENO, block.data(), block.size());
    WG_REQUIRE(size >= 0, "cannot read standard input: {}", std::strerror(errno));
    block.resize(size);
    return block;
  }

  TextReader reader_{"standard input", read_some};
  std::string text_;
  int64_t number_ = 0;
};

/// The turns so far, and the model that goes on from them.
class Chat {
 public:
  Chat(nn::LanguageModel& model, data::Tokenizer tokenizer, data::ChatFormat format,
       nn::GenerateOptions options, const std::optional<std::string>& system)
      : generator_(model),
        tokenizer_(std::move(tokenizer)),
        format_(std::move(format)),
        options_(std::move(options)),
        window_(options_.window > 0 ? options_.window : model.context_length()) {
    if (system) messages_.push_back({data::Role::system, *system});
  }

  /// Gives `show` the answer piece by piece, and returns what --json prints. A refusal changes nothing.
  Json::Members answer(std::string question, const std::function<void(std::string_view)>& show) {
    std::vector<data::Message> messages = messages_;
    messages.push_back({data::Role::user, std::move(question)});
    const std::vector<int32_t> prompt = fitting_prompt(messages);
    messages_ = std::move(messages);
    nn::GenerateOptions options = options_;
    options.max_tokens = std::min(options.max_tokens, window_ - std::ssize(prompt));
    ++options_.seed;

    data::StreamDecoder decoder(tokenizer_);
    std::string text;
    size_t shown = 0;
    // The format puts its answer_start there again.
    const auto content = [&] {
      return std::string_view(text).substr(
          text.starts_with(format_.answer_start) ? format_.answer_start.size() : 0);
    };
    const auto show_rest = [&] { show(content().substr(std::exchange(shown, content().size()))); };
    options.on_token = [&](int32_t id) {
      text += decoder.push(id);
      if (!format_.answer_start.starts_with(text)) show_rest();
      return true;
    };
    const std::vector<int32_t> ids = generator_.generate(prompt, options);
    text += decoder.finish();
    show_rest();
    messages_.push_back({data::Role::assistant, std::string(content())});
    cut_short_ = std::ssize(ids) == options.max_tokens;
    return {{"text", content()},
            {"ids", ids},
            {"stopped", !cut_short_},
            {"prompt_tokens", std::ssize(prompt)},
            {"cached_tokens", generator_.reused()}};
  }
  bool cut_short() const { return cut_short_; }

 private:
  /// Forgets the oldest rounds until the answer has room. The system message stays.
  std::vector<int32_t> fitting_prompt(std::vector<data::Message>& messages) const {
    const int64_t first = messages[0].role == data::Role::system ? 1 : 0;
    for (int64_t forgotten = 0;; ++forgotten) {
      std::vector<int32_t> prompt = tokenizer_.encode(format_.prompt(messages));
      if (std::ssize(prompt) + std::min(options_.max_tokens, window_ / 4) > window_ &&
          std::ssize(messages) > first + 1) {
        messages.erase(messages.begin() + first, messages.begin() + first + 2);
        continue;
      }
      WG_REQUIRE(std::ssize(prompt) < window_,
                 "the turn makes a prompt of {}, and the model sees at most {} with its answer",
                 format_count(std::ssize(prompt), "token"), window_);
      if (forgotten > 0)
        logging::warning("the model sees at most {} tokens, so it forgets the oldest {}", window_,
                         format_count(forgotten, "round"));
      return prompt;
    }
  }

  nn::Generator generator_;
  data::Tokenizer tokenizer_;
  data::ChatFormat format_;
  nn::GenerateOptions options_;
  int64_t window_;
  std::vector<data::Message> messages_;
  bool cut_short_ = false;
};

}  // namespace

int run_chat(Flags& flags) {
  ModelFlags model_flags;
  std::optional<std::filesystem::path> tokenizer_path;
  std::optional<std::string> system;
  std::string format_name;
  GenerateFlags generate{.options = {.max_tokens = 1024, .sampling = {.temperature = 0.7}}};
  MachineFlags machine;
  bool json = false;
  model_flags.declare(flags);
  flags.add("--system TEXT", system, "The system message (default: the chat format's, if it has one)");
  flags.add("--chat-format NAME|FILE", format_name, kChatFormatHelp);
  flags.add("--tokenizer DIR", tokenizer_path, kTokenizerHelp);
  generate.declare(flags);
  machine.declare(flags, false);
  flags.add("--json", json, "Print each answer as a line of JSON, once it is whole");
  flags.parse({"widegrad chat --model runs/chat",
               R"(echo "Who are you?" | widegrad chat --model SmolLM2-135M-Instruct/ --temperature 0)"});

  train::ModelSource source = model_flags.open();
  train::TokenizerSource tokenizer = source.tokenizer(tokenizer_path);
  warn_of_wrong_tokenizer(source, tokenizer);
  const int64_t known_ids = tokenizer.tokenizer.vocab_size();
  const std::shared_ptr<const data::ChatFormat> format = train::set_up_chat(source, tokenizer, format_name);
  WG_REQUIRE(format, "{}: {}", source.folder.string(), data::no_chat_format());
  if (tokenizer.tokenizer.vocab_size() > known_ids) {
    logging::warning("the model has never seen the tokens of the chat format {}; train it on chats first",
                     excerpt(format->name));
  }
  WG_REQUIRE(!system || format->system, "--system: the chat format {} has no system message", format->name);
  WG_REQUIRE(system != "" || !format->system_in_user_turn,
             "--system: the chat format {} cannot express an empty one; leave the flag out", format->name);
  require_utf8(system.value_or(""), "--system");
  const nn::GenerateOptions options = fit_generation(source, tokenizer, generate.asked());
  const auto model = generate.build(source, machine.select());

  Chat chat(*model, tokenizer.tokenizer, *format, options, system);
  TypedLines lines;
  while (std::optional<std::string> line = lines.next()) {
    Json::Members answer;
    try {
      answer = chat.answer(std::move(*line), [&](std::string_view piece) {
        if (!json) print(piece);
      });
    } catch (const InputError& error) {
      if (isatty(STDIN_FILENO) == 0) throw;
      logging::warning("{}", error.what());
      continue;
    }
    json ? print_json(answer) : print("\n");
    if (chat.cut_short() && !json)
      logging::warning("the answer is cut short by --tokens, or by what the model can see");
  }
  return 0;
}

}  // namespace wg::cli
