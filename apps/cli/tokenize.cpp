// widegrad tokenize: text to token ids, as llm.c shards or as JSON.
#include <utility>

#include <fmt/ranges.h>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/data/text_files.h>
#include <widegrad/apps/data/token_files.h>
#include <widegrad/apps/train/progress.h>
#include <widegrad/apps/train/signals.h>
#include <widegrad/core/device.h>
#include <widegrad/core/format.h>
#include <widegrad/core/text.h>

namespace wg::cli {
namespace {

class Tokenize : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("INPUT...", inputs_, "Files or folders of text and JSON Lines")->required();
    flags.add("--tokenizer DIR", tokenizer_, "A folder with a tokenizer.json (default: bytes)");
    flags.add("--out FILE", out_, "Write an llm.c shard, with the end-of-text id between documents");
    flags.add("--json", json_, "Print the inputs' own ids, with nothing between documents");
    flags.add("--shard-tokens N", shard_tokens_, "After this many tokens, go on in NAME_000001.bin and so on",
              between(1, data::kMaxShardTokens));
    flags.add("--threads N", threads_, "Threads to use (default: every core)", between(1, kMaxThreads));
  }

  int run() override {
    WG_REQUIRE(out_.has_value() != json_, "tokenize: give either --out FILE or --json");
    use_threads(threads_);
    const data::Tokenizer tokenizer = train::load_tokenizer(tokenizer_.value_or("bytes"));
    out_ ? write_shards(tokenizer, *out_) : print_ids(tokenizer);
    return 0;
  }

 private:
  void encode(data::TextEncoder encoder,
              const std::function<void(const data::DataFile&, const data::TextChunk&)>& emit) const {
    const std::vector<data::DataFile> files = data::find_data_files(inputs_);
    int64_t total = 0, done = 0;
    for (const data::DataFile& file : files) total += file.bytes;
    train::Progress progress("tokenize", total, 0, train::Progress::Unit::bytes);
    encoder.encode(files, [&](const data::DataFile& file, const data::TextChunk& chunk) {
      emit(file, chunk);
      progress.update(done += chunk.bytes);
    });
  }

  void print_ids(const data::Tokenizer& tokenizer) const {
    // The opening waits for the first ids, so that an input that is refused at once prints nothing.
    bool opened = false;
    encode({tokenizer, std::nullopt}, [&](const data::DataFile& /*file*/, const data::TextChunk& chunk) {
      if (chunk.ids.empty()) return;
      print(
          fmt::format("{}{}", std::exchange(opened, true) ? "," : R"({"ids":[)", fmt::join(chunk.ids, ",")));
    });
    print(opened ? "]}\n" : "{\"ids\":[]}\n");
  }

  void write_shards(const data::Tokenizer& tokenizer, const std::filesystem::path& out) const {
    if (out.has_parent_path()) make_folder(out.parent_path());
    const train::StopSignals signals("\n");  // so that unfinished shards are removed
    data::ShardWriter writer(out, tokenizer.vocab_size(), shard_tokens_);
    int64_t tokens = 0, documents = 0;
    encode({tokenizer, tokenizer.end_of_text()}, [&](const data::DataFile& file,
                                                     const data::TextChunk& chunk) {
      WG_REQUIRE(
          chunk.prompts.empty(),
          "{}: has prompts, which a shard cannot mask; give this file to `widegrad train --data` as it is",
          file.path.string());
      WG_ENSURE(!train::StopSignals::received(), "interrupted");
      writer.write(chunk.ids);
      tokens += std::ssize(chunk.ids);
      documents += chunk.documents;
    });
    WG_REQUIRE(tokens > 0, "{}: is empty: it has no tokens", inputs_[0].string());
    const std::vector<std::filesystem::path> shards = writer.finish();
    print(fmt::format("{} of {} in {}{}\n", format_count(tokens, "token"),
                      format_count(documents, "document"), printable(out.string()),
                      shards.size() > 1 ? " to " + printable(shards.back().string()) : ""));
  }

  std::vector<std::filesystem::path> inputs_;
  std::optional<std::filesystem::path> tokenizer_, out_;
  bool json_ = false;
  int64_t shard_tokens_ = data::kMaxShardTokens;
  std::optional<int> threads_;
};

const Registration<Tokenize> kTokenize(
    {.name = "tokenize",
     .position = 50,
     .summary = "Turn text into token ids",
     .examples = "  widegrad tokenize --tokenizer gpt2 corpus/ --out tokens/train.bin\n"
                 "  widegrad tokenize --tokenizer gpt2 note.txt --json"});

}  // namespace
}  // namespace wg::cli
