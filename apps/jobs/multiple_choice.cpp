#include <algorithm>
#include <numeric>

#include <widegrad/apps/jobs/multiple_choice.h>
#include <widegrad/apps/run/progress.h>
#include <widegrad/apps/run/together.h>
#include <widegrad/apps/text/unicode.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/core/allocator.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/kernels/softmax.h>
#include <widegrad/optim/sharding.h>

namespace wg::train {
namespace {

/// Rows are a multiple of this long, since a GPU builds plans for each new shape.
constexpr int64_t kChoiceRowStep = 16;

/// A prompt with one of its choices.
struct Attempt {
  std::vector<int32_t> ids;
  int64_t scored = 0;  ///< The last ones, which are the choice's.
  bool cut = false;
  double loss = 0;  ///< Their sum.
};

std::vector<int32_t> encode_from_start(const data::Tokenizer& tokenizer, std::string_view text) {
  std::vector<int32_t> ids = tokenizer.encode(text);
  const std::optional<int32_t> begin = tokenizer.begin_of_text();
  if (begin && (ids.empty() || ids[0] != *begin)) ids.insert(ids.begin(), *begin);
  return ids;
}

/// The prompt keeps the tokens that it has alone, without white space at its end. The choice has those of the
/// whole text that come after as many.
Attempt attempt_of(const data::Question& question, const std::string& choice,
                   const data::Tokenizer& tokenizer, int64_t max_length) {
  std::string_view prompt = question.prompt;
  while (const size_t space = data::trailing_space(prompt)) prompt.remove_suffix(space);
  Attempt attempt = {encode_from_start(tokenizer, prompt)};
  std::vector<int32_t>& ids = attempt.ids;
  const std::vector<int32_t> whole = encode_from_start(tokenizer, question.prompt + " " + choice);
  attempt.scored = std::ssize(whole) - std::ssize(ids);
  if (ids.empty() && tokenizer.end_of_text()) ids.push_back(*tokenizer.end_of_text());
  WG_REQUIRE(!ids.empty(), "{}: the prompt is empty, and the tokenizer has no token to start from",
             question.place);
  WG_REQUIRE(attempt.scored > 0, "{}: a choice adds no token to the prompt", question.place);
  WG_REQUIRE(attempt.scored <= max_length,
             "{}: a choice has {} tokens, and the model is given {}; raise --seq-len", question.place,
             attempt.scored, max_length);
  ids.insert(ids.end(), whole.end() - attempt.scored, whole.end());
  attempt.cut = std::ssize(ids) > max_length + 1;
  if (attempt.cut) ids.erase(ids.begin(), ids.end() - (max_length + 1));
  return attempt;
}

/// Fills in the losses, with each attempt in a row of `length`.
void run_attempts(nn::LanguageModel& model, std::span<Attempt* const> attempts, int64_t length) {
  const int64_t rows = std::ssize(attempts);
  std::vector<int32_t> inputs(rows * length), targets(rows * length, kernels::kIgnoreTarget);
  for (int64_t row = 0; row < rows; ++row) {
    const Attempt& attempt = *attempts[row];
    std::copy(attempt.ids.begin(), attempt.ids.end() - 1, inputs.begin() + row * length);
    std::copy_backward(attempt.ids.end() - attempt.scored, attempt.ids.end(),
                       targets.begin() + row * length + std::ssize(attempt.ids) - 1);
  }
  const auto on_device = [&](const std::vector<int32_t>& ids) {
    return Tensor::from_vector(ids, {rows, length}, DType::int32, model.device());
  };
  const std::vector<float> losses =
      model.loss(on_device(inputs), on_device(targets), Reduction::none).value().to_vector();
  for (int64_t row = 0; row < rows; ++row)
    attempts[row]->loss =
        std::accumulate(losses.begin() + row * length, losses.begin() + (row + 1) * length, 0.0);
}

/// Attempts of about one length share a pass, and the ranks take the passes in turn.
void score_attempts(nn::LanguageModel& model, std::vector<Attempt*> attempts,
                    dist::Communicator& communicator, const ChoiceOptions& options) {
  const auto row_length = [&](const Attempt* attempt) {
    return std::min(options.max_length,
                    ceil_div(std::ssize(attempt->ids) - 1, kChoiceRowStep) * kChoiceRowStep);
  };
  std::ranges::stable_sort(attempts, std::greater(), row_length);
  const auto run_share = [&] {
    const NoGrad no_grad;
    const nn::EvalScope eval_mode(model);
    std::optional<Progress> progress;
    if (communicator.rank() == 0) progress.emplace("eval", std::ssize(attempts));
    for (int64_t first = 0, pass = 0; first < std::ssize(attempts); ++pass) {
      const int64_t length = row_length(attempts[first]);
      const int64_t rows =
          std::clamp<int64_t>(options.tokens_per_pass / length, 1, std::ssize(attempts) - first);
      if (pass % communicator.size() == communicator.rank())
        run_attempts(model, std::span(attempts).subspan(first, rows), length);
      first += rows;
      if (progress) progress->update(first);
    }
  };
  together(communicator, "scoring the choices", [&] {
    optim::with_weights(model.parameters(), communicator, run_share);
    return std::string();
  });
  std::vector<double> losses(attempts.size());
  std::ranges::transform(attempts, losses.begin(), &Attempt::loss);
  const Tensor all = Tensor::from_vector(losses, {std::ssize(losses)}, DType::fp64, communicator.device());
  communicator.all_reduce(all, "the choices' losses").wait();
  communicator.synchronize("the choices' losses");
  losses = all.to_vector<double>();
  for (size_t i = 0; i < attempts.size(); ++i) {
    WG_ENSURE(std::isfinite(losses[i]),
              "a choice's loss is not finite in {}; check the weights, or try --precision fp32",
              model.dtype());
    attempts[i]->loss = losses[i];
  }
}

/// Whether the choice with the lowest loss is the right one. The first wins a tie.
bool picks_the_answer(const data::Question& question, const std::vector<Attempt>& attempts,
                      bool per_character) {
  std::vector<double> losses;
  for (const std::string& choice : question.choices) {
    // Equal choices tie, whatever the rounding of their rows.
    const double loss = attempts[std::ranges::find(question.choices, choice) - question.choices.begin()].loss;
    const auto characters = std::ranges::count_if(choice, [](char byte) { return (byte & 0xC0) != 0x80; });
    losses.push_back(per_character ? loss / double(characters) : loss);
  }
  return std::ranges::min_element(losses) == losses.begin() + int64_t(question.answer);
}

}  // namespace

ChoiceResult evaluate_choices(nn::LanguageModel& model, const data::Tokenizer& tokenizer,
                              const std::vector<data::Question>& questions, dist::Communicator& communicator,
                              const ChoiceOptions& options) {
  std::vector<std::vector<Attempt>> attempts(questions.size());
  for (size_t i = 0; i < questions.size(); ++i) {
    for (const std::string& choice : questions[i].choices) {
      attempts[i].push_back(attempt_of(questions[i], choice, tokenizer, options.max_length));
      const int32_t largest = std::ranges::max(attempts[i].back().ids);
      WG_REQUIRE(largest < model.vocab_size(),
                 "{}: has token id {}, outside the vocabulary of {}; use the model's own tokenizer",
                 questions[i].place, largest, model.vocab_size());
    }
  }
  std::vector<Attempt*> all;
  int64_t cut = 0;
  for (std::vector<Attempt>& own : attempts) {
    for (Attempt& attempt : own) all.push_back(&attempt);
    cut += std::ranges::any_of(own, &Attempt::cut);
  }
  if (cut > 0 && communicator.rank() == 0) {
    logging::warning("cut the start of the prompt in {} of {}, to fit {} tokens", format_count(cut),
                     format_count(std::ssize(questions), "question"), options.max_length);
  }
  score_attempts(model, std::move(all), communicator, options);

  ChoiceResult result;
  for (size_t i = 0; i < questions.size(); ++i) {
    result.accuracy += picks_the_answer(questions[i], attempts[i], false) ? 1 : 0;
    result.accuracy_norm += picks_the_answer(questions[i], attempts[i], true) ? 1 : 0;
    result.loss += attempts[i][questions[i].answer].loss;
    result.targets += attempts[i][questions[i].answer].scored;
  }
  result.accuracy /= double(questions.size());
  result.accuracy_norm /= double(questions.size());
  result.loss /= double(result.targets);
  return result;
}

}  // namespace wg::train
