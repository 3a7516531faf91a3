// The kernels that apply an AttentionMask for plain attention, and that lay documents out for cuDNN.
#pragma once

#include <array>

#include <widegrad/kernels/attention_mask.h>

namespace wg::kernels::cuda {

/// Which scores a tensor [matrices, rows, n >= keys] holds. There is a matrix for each sequence and KV head,
/// and its row r belongs to query r % queries.
struct ScorePlace {
  int64_t kv_heads, queries, keys;
  int64_t first_matrix, first_row;
};

/// The softmax of the visible part of each row of contiguous `scores`, and 0 in the rest. `log_sums`,
/// optional fp32 [matrices, rows], gets the log of each row's sum of exponentials.
void masked_softmax(const Tensor& y, const Tensor& log_sums, const Tensor& scores, const AttentionMask& mask,
                    const ScorePlace& place);

// The rest need documents with a bound. Each document has a slot, and the spare slots are empty.

/// cuDNN's ragged tensors have this many layouts.
inline constexpr int kRaggedLayouts = 5;

struct SlotTables {
  Tensor lengths;  ///< int32 [slots]
  Tensor
      offsets;  ///< int64 [kRaggedLayouts, n > slots]: each slot's start times each stride. Rows are aligned.
};

SlotTables slot_tables(const Documents& documents, const std::array<int64_t, kRaggedLayouts>& token_strides);

/// Copy between contiguous fp32 [batch, heads, T] and [slots, heads, T], in which 0 follows each document.
void stats_to_slots(const Tensor& by_slot, const Tensor& by_row, const Documents& documents);
void stats_from_slots(const Tensor& by_row, const Tensor& by_slot, const Documents& documents);

/// Writes NaN to the tokens of contiguous x [batch, T, ...] whose documents are past the bound.
void spoil_tokens_without_slot(const Tensor& x, const Documents& documents);

}  // namespace wg::kernels::cuda
