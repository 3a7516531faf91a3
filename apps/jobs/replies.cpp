// Job::answer(), and the answers that Job::evaluate() draws.
#include <algorithm>

#include <widegrad/apps/jobs/generation.h>
#include <widegrad/apps/run/progress.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>

namespace wg::train {
namespace {

/// Prompts of like length go into a batch from among this many batches' worth. Their replies come together.
constexpr int64_t kSortedBatches = 16;

std::string_view without_reasoning(std::string_view answer) {
  constexpr std::string_view kEnd = "</think>";
  const size_t at = answer.rfind(kEnd);
  return data::trimmed(at == answer.npos ? answer : answer.substr(at + kEnd.size()));
}

}  // namespace

std::vector<data::Prompt> prompts_of(OpenJob& open, const std::vector<data::DataFile>& files) {
  data::ReadOptions reading = open.job.reading;
  reading.preferences = data::Preferences::chosen;
  std::vector<data::Prompt> prompts;
  for (const data::DataFile& file : files) {
    const size_t before = prompts.size();
    data::read_prompts(file, open.tokenizer.tokenizer, reading,
                       [&](data::Prompt prompt) { prompts.push_back(std::move(prompt)); });
    WG_REQUIRE(prompts.size() > before, "{}: is empty: it has no prompts", file.name());
  }
  if (std::ranges::any_of(prompts, &data::Prompt::is_chat))
    stop_at_end_of_turn(open.tokenizer, *reading.chat);
  return prompts;
}

void draw_replies(const OpenJob& open, nn::LanguageModel& model, std::span<const data::Prompt> prompts,
                  const nn::GenerateOptions& options, int64_t memory, bool verbose,
                  const std::function<void(const Reply&)>& take) {
  const data::Tokenizer& tokenizer = open.tokenizer.tokenizer;
  nn::GenerateOptions fitted = fit_generation(open.model, open.tokenizer, options);
  const int64_t window = std::min(fitted.window > 0 ? fitted.window : INT64_MAX, model.context_length());
  const int64_t cut =
      std::ranges::count_if(prompts, [&](const data::Prompt& each) { return std::ssize(each.ids) > window; });
  if (cut > 0)
    logging::warning("the model sees at most {} tokens, so the start of {} is cut", window,
                     format_count(cut, "prompt"));

  std::optional<Progress> progress;
  if (verbose) progress.emplace("generate", std::ssize(prompts));
  nn::BatchOptions batch = {.most_bytes = memory / 2};
  if (open.job.batch.given()) batch.most_texts = open.job.batch;
  for (int64_t done = 0; done < std::ssize(prompts);) {
    const auto some =
        prompts.subspan(done, std::min(kSortedBatches * batch.most_texts, std::ssize(prompts) - done));
    std::vector<std::vector<int32_t>> starts(some.size());
    std::ranges::transform(some, starts.begin(), &data::Prompt::ids);
    fitted.seed = options.seed + done;
    if (progress) batch.on_progress = [&](int64_t more) { progress->update(done + more); };
    const std::vector<std::vector<int32_t>> made = nn::generate_batch(model, starts, fitted, batch);
    for (size_t i = 0; i < some.size(); ++i) {
      Reply reply = {tokenizer.decode(starts[i]), tokenizer.decode(made[i], data::Place::inside), made[i],
                     std::ssize(made[i]) < options.max_tokens, some[i].expected};
      const std::string start = some[i].is_chat ? open.job.reading.chat->answer_start() : "";
      if (reply.text.starts_with(start)) reply.text.erase(0, start.size());
      if (reply.expected && reply.expected->starts_with(start)) reply.expected->erase(0, start.size());
      take(reply);
    }
    done += std::ssize(some);
  }
}

bool is_expected(const Reply& reply) {
  return reply.expected && without_reasoning(reply.text) == without_reasoning(*reply.expected);
}

void Job::answer(const Paths& paths, const nn::GenerateOptions& options,
                 const std::function<void(const Reply&)>& take) const {
  OpenJob open(*this, OpenJob::Purpose::evaluate);
  warn_of_wrong_tokenizer(open.model, open.own_tokenizer);
  open.job.reading.needs_answers = false;
  const std::vector<data::Prompt> prompts = prompts_of(open, open.read_as_trained(paths, /*verbose=*/true));
  const std::unique_ptr<nn::LanguageModel> built = build_to_generate(*this, open.model, options.use_cache);
  draw_replies(open, *built, prompts, options, free_memory(built->device()), /*verbose=*/true, take);
}

}  // namespace wg::train
