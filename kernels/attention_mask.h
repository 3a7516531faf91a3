// Which keys each query of an attention sees.
#pragma once

#include <algorithm>

#include <widegrad/core/tensor.h>
#include <widegrad/kernels/backend.h>

namespace wg::kernels {

/// The documents that are packed into the rows of a batch. Make it once per forward pass: copies share its
/// memory, and the host never waits for it.
class Documents {
 public:
  /// Each row is one document.
  Documents() = default;

  /// A document is a run of equal ids within a row of int32 `ids` [batch, T].
  ///
  /// `most`, unless it is 0, promises that all the rows together hold at most that many documents, which lets
  /// a GPU skip the scores between them. More are refused on the CPU. On a GPU, which cannot tell the host,
  /// attention gives either the right result or NaN for those past the bound.
  explicit Documents(const Tensor& ids, int64_t most = 0);

  bool defined() const { return positions_.defined(); }
  /// int32 [batch, T], which count from 0 in each document.
  const Tensor& positions() const { return positions_; }

  /// int32 [batch, T]: each token's document is tokens [begin, end) of its row.
  const Tensor& begins() const { return begins_; }
  const Tensor& ends() const { return ends_; }
  /// The bound on their number, or 0.
  int64_t most() const { return starts_.defined() ? starts_.numel() - 1 : 0; }
  /// With a bound, int32 [most + 1]: each document's first token, counting through all the rows, and then
  /// batch * T in the places that are left.
  const Tensor& starts() const { return starts_; }

  /// Refuses documents that are not those of the tokens of x [batch, T, ...].
  void require_for(std::string_view op, const Tensor& x) const;

 private:
  Tensor positions_, begins_, ends_, starts_;
};

/// Query i sees key j if all three allow it, so it always sees itself.
struct AttentionMask {
  /// Only j <= i.
  bool causal = true;
  /// Unless it is 0, only |i - j| < window. A causal query then sees the last `window` tokens, with itself.
  int64_t window = 0;
  /// Only those of its own document. With more keys than queries, they are the keys' documents.
  Documents documents;
};

/// Keys [begin, end).
struct KeyRange {
  int64_t begin, end;
};

/// An AttentionMask as a kernel takes it.
struct VisibleKeys {
  bool causal = true;
  int64_t window = 0, keys = 0;
  const int32_t *begins = nullptr, *ends = nullptr;  ///< The documents', if there are any.

  /// Neither end falls as `position`, the query's place among the keys, grows.
  WG_HOST_DEVICE KeyRange operator()(int64_t sequence, int64_t position) const {
    KeyRange seen = {0, keys};
    if (begins != nullptr) seen = {begins[sequence * keys + position], ends[sequence * keys + position]};
    if (window > 0)
      seen = {std::max(seen.begin, position - window + 1), std::min(seen.end, position + window)};
    if (causal) seen.end = position + 1;
    return seen;
  }
};

// Fills in the tensors of `documents`. `ids` is contiguous.
WG_BACKENDS(void find_documents(const Documents& documents, const Tensor& ids))

}  // namespace wg::kernels
