// How tokens become a language model's rows: docs/data.md has the rules.
#pragma once

#include <cstdint>

namespace wg::data {

enum class Packing {
  stream,   ///< All tokens are joined and cut into windows.
  records,  ///< Whole records share rows, in which a language model keeps them apart.
  by_kind,  ///< `records` for files with prompts or chats, and windows for the rest.
};

/// The field of a batch of records that nn::Documents takes: int32 [batch, T]. It is also the
/// inputs' labels().
inline constexpr const char* kDocumentsField = "documents";

/// What packing made of some records.
struct RecordCounts {
  int64_t records = 0;                       ///< All of them, with those that are dropped.
  int64_t cut = 0;                           ///< Those that are longer than a row.
  int64_t dropped = 0;                       ///< Those with nothing to score, whether cut or not.
  int64_t lost_targets = 0;                  ///< Those that the cuts took.
  int64_t rows = 0, places = 0, filled = 0;  ///< `filled` counts the places that are not padding.

  RecordCounts& operator+=(const RecordCounts& other);
};

}  // namespace wg::data
