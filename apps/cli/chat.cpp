// widegrad chat
#include <cstring>

#include <unistd.h>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/job_flags.h>
#include <widegrad/apps/data/readers/records.h>
#include <widegrad/apps/jobs/chat.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>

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

void print_answer(const train::Answer& answer, bool json) {
  if (json) {
    return print_json({{"text", answer.text},
                       {"ids", answer.ids},
                       {"stopped", answer.stopped},
                       {"prompt_tokens", answer.prompt_tokens},
                       {"cached_tokens", answer.cached_tokens}});
  }
  print("\n");
  if (!answer.stopped) logging::warning("the answer is cut short by --tokens, or by what the model can see");
}

}  // namespace

int run_chat(Flags& flags) {
  JobFlags shared(flags);
  train::ChatOptions options;
  bool json = false;
  shared.add_trained_model();
  flags.add("--system TEXT", options.system,
            "The system message (default: the chat format's, if it has one)");
  shared.add_chat_format();
  shared.add_tokenizer();
  nn::GenerateOptions generate = {.max_tokens = options.max_tokens,
                                  .sampling = {.temperature = options.temperature}};
  shared.add_generation(generate);
  shared.add_device();
  flags.add("--json", json, "Print each answer as a line of JSON, once it is whole");
  shared.parse({"widegrad chat --model runs/chat",
                R"(echo "Who are you?" | widegrad chat --model SmolLM2-135M-Instruct/ --temperature 0)"});

  train::Chat chat =
      shared.job.chat({options.system, generate.max_tokens, generate.sampling.temperature,
                       generate.sampling.top_k, generate.sampling.top_p, generate.seed, generate.use_cache});
  TypedLines lines;
  while (std::optional<std::string> line = lines.next()) {
    try {
      print_answer(chat.answer(std::move(*line), json ? train::ShowText() : print), json);
    } catch (const InputError& error) {
      if (isatty(STDIN_FILENO) == 0) throw;
      logging::warning("{}", error.what());
    }
  }
  return 0;
}

}  // namespace wg::cli
