// How files become documents: which files count, their format, and the keys of a record that hold its text.
#pragma once

#include <string>

namespace wg::data {

/// A run keeps the rules that it began with, since other rules may give it other tokens.
enum class Rules {
  first = 1,    ///< Text and JSON Lines only. Any file of an unknown name is text, in a folder too.
  current = 2,  ///< As docs/data.md describes.
};

/// Each field but the last is the flag of that name. An empty one is a flag that was not given.
struct ReadOptions {
  std::string format;  ///< text, jsonl, json, csv or parquet.
  std::string text_field, prompt_field, completion_field;
  bool skip_bad_records = false;
  Rules rules = Rules::current;
};

}  // namespace wg::data
