// Files of multiple-choice questions.
#include <widegrad/apps/data/questions.h>
#include <widegrad/apps/data/sources.h>

#include "tests/support/testing.h"

namespace wg::testing {
namespace {

std::vector<data::Question> questions_in(const std::string& lines, const data::ReadOptions& options = {}) {
  const ScratchDir dir;
  const data::DataFile file = data::find_data_files({dir.write("quiz.jsonl", lines)}, {}, options).at(0);
  EXPECT_TRUE(holds_questions(file, options));
  return read_questions(file, options);
}

std::string quiz_line(std::string_view answer) {
  return fmt::format(R"({{"prompt": "?", "choices": ["x", "0", "A", "y"], "answer": {}}})", answer) + "\n";
}

TEST(Questions, HellaSwagIsWordedAsTheHarnessWordsIt) {
  const std::string start =
      R"({"activity_label": " Tea", "ctx_a": "[header] Brew it [title] Boil.   Wait [x\n] [[y] z", "ctx": "unused", )"
      R"("ctx_b": "\u00e9MILE and \u00c9va", "endings": ["[step] Pour. ", "stir [title] Sip"])";
  for (const char* label : {"1", R"("1")"}) {
    const data::Question question = questions_in(start + R"(, "label": )" + label + "}").at(0);
    EXPECT_EQ(question.prompt, "Tea: Brew it. Boil.  Wait [x\n] z \u00c9mile and \u00e9va");
    EXPECT_EQ(question.choices, (std::vector<std::string>{" Pour.", "stir. Sip"}));
    EXPECT_EQ(question.answer, 1);
  }
  for (const char* end : {"}", R"(, "label": ""})"})
    EXPECT_TRUE(refuses([&] { questions_in(start + end); }, {"quiz.jsonl: line 1", "test split"}));
}

TEST(Questions, AnAnswerIsAnIndexATextOrALetterIfThatIsClear) {
  for (const char* answer : {"3", "3.0", R"("3")", R"("y")", R"("D")", R"("d")"})
    EXPECT_EQ(questions_in(quiz_line(answer)).at(0).answer, 3) << answer;
  for (const char* answer : {R"("0")", R"("A")"})
    EXPECT_TRUE(refuses([&] { questions_in(quiz_line(answer)); }, {"could mean choice"})) << answer;
  for (const char* answer : {"4", "-1", "0.5", "true", "[0]", R"("E")", R"("")"})
    EXPECT_TRUE(refuses([&] { questions_in(quiz_line(answer)); }, {"an index from 0 to 3"})) << answer;
}

TEST(Questions, BadOnesAreRefusedOrSkipped) {
  const std::string lines =
      quiz_line("0") + R"({"prompt": "?", "choices": [1, 2], "answer": 0})" + "\n" + quiz_line("1");
  EXPECT_TRUE(refuses([&] { questions_in(lines); }, {"line 2", "two or more strings", "--skip-bad-records"}));
  const CapturedLog log;
  EXPECT_EQ(questions_in(lines, {.skip_bad_records = true}).size(), 2);
  EXPECT_EQ(log.count("skipped 1 of 3 records"), 1);

  const std::string named = R"({"question": "why", "choices": ["a", "b"], "answer": 1})";
  EXPECT_TRUE(refuses([&] { questions_in(named); }, {"--prompt-field"}));
  EXPECT_EQ(questions_in(named, {.prompt_field = "question"}).at(0).prompt, "why");
}

TEST(Questions, AnswersThatCountFrom1AreRefusedAsAWhole) {
  const std::string from_1 = quiz_line("1") + quiz_line("4") + quiz_line("2");
  for (const bool skips : {false, true})
    EXPECT_TRUE(
        refuses([&] { questions_in(from_1, {.skip_bad_records = skips}); }, {"line 2", "count from 1"}));
  EXPECT_FALSE(refuses([&] { questions_in(from_1); }, {"--skip-bad-records"}));
  const CapturedLog log;
  EXPECT_EQ(questions_in(from_1 + quiz_line("0"), {.skip_bad_records = true}).size(), 3);
}

TEST(Questions, AreNotTrainedOnUnlessTheyHoldADocument) {
  const ScratchDir dir;
  const auto quiz = dir.write("quiz.jsonl", quiz_line(R"("y")"));
  EXPECT_TRUE(
      refuses([&] { data::Sources({quiz}, {}, {.seq_len = 1}); }, {"multiple-choice", "widegrad eval"}));
  EXPECT_FALSE(holds_questions(data::find_data_files({quiz}).at(0), {.completion_field = "answer"}));
}

}  // namespace
}  // namespace wg::testing
