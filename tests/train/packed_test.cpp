// Packed records and multiple-choice questions, against a model that runs each text alone.
#include <widegrad/apps/data/sources.h>
#include <widegrad/apps/jobs/multiple_choice.h>
#include <widegrad/apps/train/evaluate.h>
#include <widegrad/apps/train/objective.h>
#include <widegrad/apps/train/trainer.h>
#include <widegrad/autograd/modes.h>
#include <widegrad/kernels/softmax.h>
#include <widegrad/nn/gpt.h>

#include "tests/emu/control.h"
#include "tests/support/ranks.h"
#include "tests/support/testing.h"

namespace wg::emu {
[[gnu::weak]] Counters take_counters();  // NOLINT(readability-redundant-declaration)
}  // namespace wg::emu

namespace wg::train {
namespace {

/// Its weights are large, so that a token's context and position matter.
nn::GptConfig sharp_config(nn::Positions positions) {
  return {.vocab_size = 64,
          .context_length = 32,
          .layers = 1,
          .width = 16,
          .heads = 2,
          .positions = positions,
          .init_stddev = 0.5};
}

/// The summed loss of the last `scored` bytes of a text.
double loss_alone(nn::LanguageModel& model, const std::string& text, size_t scored) {
  const NoGrad no_grad;
  const std::vector<int32_t> inputs(text.begin(), text.end() - 1);
  std::vector<int32_t> targets(text.begin() + 1, text.end());
  std::fill_n(targets.begin(), targets.size() - scored, kernels::kIgnoreTarget);
  const Shape shape = {1, std::ssize(inputs)};
  return model
      .loss(Tensor::from_vector(inputs, shape, DType::int32, model.device()),
            Tensor::from_vector(targets, shape, DType::int32, model.device()), Reduction::sum)
      .item();
}

struct Sums : testing::ScratchDir {
  std::vector<std::pair<std::string, std::string>> pairs;
  data::Sources::Paths paths;

  Sums() {
    std::string lines;
    for (int i = 0; i < 12; ++i) {
      const auto& [sum, result] =
          pairs.emplace_back(fmt::format("{}*{}=", i, i * i), fmt::format("{};", i * i * i));
      lines += fmt::format("{{\"prompt\": \"{}\", \"completion\": \"{}\"}}\n", sum, result);
    }
    paths = {write("sums.jsonl", lines)};
  }
};

WG_DEVICE_SUITE(PackedRecords);

TEST_P(PackedRecords, ScoreAsEachDoesAloneAtAnyLengthAndOnAnyRanks) {
  const Sums sums;
  testing::on_ranks(2, device(), [&](const std::shared_ptr<dist::Communicator>& ranks) {
    for (const nn::Positions positions : {nn::Positions::learned, nn::Positions::rotary}) {
      manual_seed(1);
      nn::Gpt model(sharp_config(positions), {.device = ranks->device()});
      double sum = 0;
      int64_t targets = 0;
      for (const auto& [prompt, completion] : sums.pairs) {
        sum += loss_alone(model, prompt + completion, completion.size());
        targets += std::ssize(completion);
      }
      const auto packed = [&](int64_t seq_len, const data::SourceOptions& options) {
        const auto set = data::Sources::for_evaluation(sums.paths, {.seq_len = seq_len}, options);
        return evaluate(model, token_loss(model), *set.data, *ranks, {.verbose = false});
      };
      for (const auto& [seq_len, shares_rows] : {std::pair(11, true), {32, true}, {32, false}}) {
        const Evaluation result =
            packed(seq_len, {.packing = data::Packing::records, .shares_rows = shares_rows});
        EXPECT_EQ(result.targets, targets);
        EXPECT_NEAR(result.loss, sum / double(targets), 1e-5);
      }
      EXPECT_GT(std::abs(packed(32, {.packing = data::Packing::stream}).loss - sum / double(targets)), 0.01);
    }
  });
}

TEST_P(PackedRecords, TrainAlikeInAGraphAndWithRecomputeAndNeverWait) {
  const Sums sums;
  const data::Sources sources(sums.paths, {}, {.seq_len = 16}, {.packing = data::Packing::by_kind});
  const auto take_counters = &emu::take_counters;
  const auto last_loss = [&](bool graph, bool recompute) {
    manual_seed(1);
    nn::Gpt model(sharp_config(nn::Positions::rotary), {.device = device(), .recompute = recompute});
    int calls = 0;
    const auto loss = [&](const data::Batch& batch) {
      if (take_counters != nullptr && device().is_cuda() && ++calls >= 3) {
        const int64_t waits = take_counters().host_waits;
        EXPECT_TRUE(calls == 3 || waits == 0);
      }
      return token_loss(model)(batch);
    };
    const Options options = {.schedule = {.steps = 5}, .batch = 2, .cuda_graph = graph, .verbose = false};
    return Trainer(model, loss, sources.train(), nullptr, options).run().value().loss;
  };
  const double plain = last_loss(false, false);
  EXPECT_NEAR(last_loss(false, true), plain, 1e-5);
  EXPECT_NEAR(last_loss(true, true), plain, 1e-5);
}

WG_DEVICE_SUITE(MultipleChoice);

TEST_P(MultipleChoice, PicksByTheLossAndByTheLossForEachCharacter) {
  testing::on_ranks(2, device(), [&](const std::shared_ptr<dist::Communicator>& ranks) {
    manual_seed(1);
    nn::Gpt model(sharp_config(nn::Positions::learned), {.device = ranks->device()});
    // The first prompt's space moves to the choices, and the second prompt loses its start.
    for (const std::string prompt : {"1+1= ", "0123456789+9876543210="}) {
      const std::vector<std::string> choices = {"2", "345678", "9;;"};
      std::vector<double> losses, normalized;
      const size_t moved = prompt.ends_with(' ') ? 2 : 1;
      for (const std::string& choice : choices) {
        const std::string text = fmt::format("{} {}", prompt, choice);
        losses.push_back(loss_alone(model, text.substr(text.size() - std::min<size_t>(text.size(), 21)),
                                    choice.size() + moved));
        normalized.push_back(losses.back() / double(choice.size()));
      }
      const auto best = [](const std::vector<double>& x) {
        return size_t(std::ranges::min_element(x) - x.begin());
      };
      ASSERT_NE(best(losses), best(normalized));
      for (size_t answer = 0; answer < choices.size(); ++answer) {
        const ChoiceResult result =
            evaluate_choices(model, {}, {{prompt, choices, answer}}, *ranks, {20, 40});
        EXPECT_EQ(result.accuracy, answer == best(losses));
        EXPECT_EQ(result.accuracy_norm, answer == best(normalized));
        EXPECT_EQ(result.targets, choices[answer].size() + moved);
        EXPECT_NEAR(result.loss * double(result.targets), losses[answer], 1e-4);
      }
    }
  });
}

}  // namespace
}  // namespace wg::train
