// widegrad tokenize: text to token ids, as llm.c shards or as JSON.
#include <algorithm>
#include <utility>

#include <fmt/ranges.h>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/job_flags.h>
#include <widegrad/apps/data/shard_writer.h>
#include <widegrad/apps/data/text_files.h>
#include <widegrad/apps/jobs/open_job.h>
#include <widegrad/apps/run/progress.h>
#include <widegrad/apps/run/signals.h>
#include <widegrad/core/format.h>
#include <widegrad/core/text.h>

namespace wg::cli {
namespace {

using train::Paths;

/// What to read, and how.
struct Inputs {
  Paths paths;
  data::ReadOptions options;

  std::vector<data::DataFile> files() const {
    const auto is_piped = [](const std::filesystem::path& path) {
      std::error_code ignored;
      return path == "-" || is_other(status(path, ignored));
    };
    std::vector<data::DataFile> found;
    for (auto path = paths.begin(); path != paths.end();) {
      const auto pipe = std::find_if(path, paths.end(), is_piped);
      if (pipe != path)
        std::ranges::move(data::find_data_files({path, pipe}, {}, options), back_inserter(found));
      path = pipe;
      if (path != paths.end()) found.push_back({.path = *path++, .piped = true});
    }
    return found;
  }
};

void encode(const std::vector<data::DataFile>& files, data::TextEncoder encoder,
            const std::function<void(const data::DataFile&, const data::TextChunk&)>& emit) {
  int64_t total = 0, done = 0;
  for (const data::DataFile& file : files) total += file.bytes;
  train::Progress progress("tokenize", total, 0, train::Progress::Unit::bytes);
  encoder.encode(files, [&](const data::DataFile& file, const data::TextChunk& chunk) {
    emit(file, chunk);
    if (!file.piped) progress.update(done += chunk.bytes);  // a pipe has no known size
  });
}

void print_ids(const Inputs& inputs, const data::Tokenizer& tokenizer) {
  // The opening waits for the first ids, so that an input that is refused at once prints nothing.
  bool opened = false;
  const auto emit = [&](const data::DataFile& /*file*/, const data::TextChunk& chunk) {
    if (chunk.ids.empty()) return;
    print(fmt::format("{}{}", std::exchange(opened, true) ? "," : R"({"ids":[)", fmt::join(chunk.ids, ",")));
  };
  encode(inputs.files(), data::TextEncoder(tokenizer, inputs.options, false), emit);
  print(opened ? "]}\n" : "{\"ids\":[]}\n");
}

void write_shards(const Inputs& inputs, const data::Tokenizer& tokenizer, const std::filesystem::path& out,
                  int64_t shard_tokens) {
  if (out.has_parent_path()) make_folder(out.parent_path());
  const train::StopSignals signals("\n");  // so that unfinished shards are removed
  const std::vector<data::DataFile> files = inputs.files();
  data::ShardWriter writer(out, data::vocabulary_of(tokenizer, tokenizer.vocab_size()), shard_tokens,
                           data::access_of_copy(files));
  int64_t tokens = 0, documents = 0;
  const auto emit = [&](const data::DataFile& file, const data::TextChunk& chunk) {
    WG_REQUIRE(chunk.prompts.empty(),
               "{}: has prompts or chats, which a shard cannot mask; give this file to `widegrad train "
               "--data` as it is",
               file.path.string());
    WG_ENSURE(!train::StopSignals::received(), "interrupted");
    writer.write(chunk.ids);
    tokens += std::ssize(chunk.ids);
    documents += chunk.documents;
  };
  encode(files, data::TextEncoder(tokenizer, inputs.options), emit);
  WG_REQUIRE(tokens > 0, "{}: is empty: it has no tokens", inputs.paths[0].string());
  const Paths shards = writer.finish();
  print(fmt::format("{} of {} in {}{}\n", format_count(tokens, "token"), format_count(documents, "document"),
                    printable(out.string()),
                    shards.size() > 1 ? " to " + printable(shards.back().string()) : ""));
}

}  // namespace

int run_tokenize(Flags& flags) {
  Inputs inputs;
  JobFlags shared(flags);
  train::Job& job = shared.job;
  std::optional<std::filesystem::path> out;
  bool json = false;
  int64_t shard_tokens = data::kMaxShardTokens;
  flags.add("INPUT...", inputs.paths, "Files or folders of text or records; - is standard input")->required();
  shared.add_reading();
  flags.add("--tokenizer DIR", job.tokenizer, "A folder with a tokenizer.json (default: bytes)");
  flags.add("--out FILE", out, "Write an llm.c shard, with the beginning and end tokens that training has");
  flags.add("--json", json, "Print the inputs' own ids, with nothing between documents");
  flags.add("--shard-tokens N", shard_tokens, "After this many tokens, go on in NAME_000001.bin and so on",
            between(1, data::kMaxShardTokens));
  flags.add("--threads N", job.machine.threads, "Threads to use (default: every core)",
            between(1, train::Machine::kMaxThreads));
  shared.parse({"widegrad tokenize --tokenizer gpt2 corpus/ --out tokens/train.bin",
                "widegrad tokenize --tokenizer gpt2 note.txt --json",
                "cat part-*.jsonl.zst | widegrad tokenize --tokenizer gpt2 - --out tokens/train.bin"});

  WG_REQUIRE(out.has_value() != json, "tokenize: give either --out FILE or --json");
  job.machine.use_threads();
  train::TokenizerSource source;
  inputs.options = train::reading_to_show(job, inputs.paths, source);
  out ? write_shards(inputs, source.tokenizer, *out, shard_tokens) : print_ids(inputs, source.tokenizer);
  return 0;
}

}  // namespace wg::cli
