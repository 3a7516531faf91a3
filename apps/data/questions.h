// Files of multiple-choice questions, as docs/fine-tuning.md describes them. Internal.
#pragma once

#include <widegrad/apps/data/data_files.h>

namespace wg::data {

struct Question {
  std::string prompt;
  std::vector<std::string> choices;
  size_t answer = 0;  ///< The right choice, counting from 0.
  std::string place;  ///< For messages, such as "quiz.jsonl: line 3".
};

/// Whether the file's first readable record has choices, and is a whole question or has nothing to train on.
bool holds_questions(const DataFile& file, const ReadOptions& options);

/// HellaSwag's records are worded as lm-evaluation-harness words them.
std::vector<Question> read_questions(const DataFile& file, const ReadOptions& options);

}  // namespace wg::data
