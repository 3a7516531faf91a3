// cuDNN's flash attention behind a plain interface. graph.cpp takes a minute to compile, so this is
// the only project header that it includes. tests/emu implements the same interface on the CPU.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

struct CUstream_st;

namespace wg::kernels::cudnn {

/// In elements. The elements of one head's vector are neighbours.
struct HeadStrides {
  int64_t batch = 0, token = 0, head = 0;
  auto operator<=>(const HeadStrides&) const = default;
};

/// How cuDNN is told of packed documents.
enum class Packing : uint8_t {
  none,
  /// Each row is one sequence, in which scores are hidden by Pointers::begins and ends.
  masked,
  /// Each document is a sequence of its own, in one of Problem::slots. cuDNN then skips the other documents.
  ragged
};

/// Everything that a plan depends on. `out` and `dout` are contiguous [batch, length, heads, value_dim], and
/// `stats` is contiguous fp32 [sequences(), heads, length].
struct Problem {
  int64_t batch = 0, length = 0, heads = 0, kv_heads = 0, head_dim = 0, value_dim = 0;
  bool fp16 = false;  ///< Otherwise bf16. It holds for the gradients too.
  float scale = 1;
  HeadStrides q, k, v;
  bool backward = false;
  bool deterministic = false;
  HeadStrides dq, dk, dv;
  bool causal = true;  ///< This and the window are AttentionMask's.
  int64_t window = 0;
  Packing packing = Packing::none;
  int64_t slots = 0;  ///< When ragged. Then dq is laid out like `out`, and dv like dk.

  int64_t sequences() const { return packing == Packing::ragged ? slots : batch; }
  auto operator<=>(const Problem&) const = default;
};

/// Device memory, each on a 16-byte boundary. The forward pass writes `out` and `stats`; the backward pass
/// reads them and overwrites the gradients.
struct Pointers {
  const void *q = nullptr, *k = nullptr, *v = nullptr;
  const void *out = nullptr, *stats = nullptr, *dout = nullptr;
  void *dq = nullptr, *dk = nullptr, *dv = nullptr;
  void* workspace = nullptr;
  /// When masked, int32 [batch, length]: each token's document is tokens [begin, end) of its row.
  const void *begins = nullptr, *ends = nullptr;
  /// When ragged, int32 [slots]: the tokens in each slot, which may be none.
  const void* lengths = nullptr;
  /// When ragged, int64 [slots + 1]: the element of that tensor at which each slot starts, and the last ends.
  const void *q_offsets = nullptr, *k_offsets = nullptr, *v_offsets = nullptr;
  const void *out_offsets = nullptr, *dk_offsets = nullptr;
};

/// A GPU that is not present, for plans that are built but never run.
struct AbsentDevice {
  int compute_capability = 0;
  std::string properties_json;
};

/// cuDNN refused a problem or failed to run it. what() is its own explanation.
class Failure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// One built plan. All of them share a cuDNN handle, so only one thread at a time may use any.
class Graph {
 public:
  /// Builds for the current CUDA device, unless `absent` is given.
  explicit Graph(const Problem& problem, const AbsentDevice* absent = nullptr);
  ~Graph();

  int64_t workspace_bytes() const;
  void execute(CUstream_st* stream, const Pointers& pointers) const;
  /// What cuDNN is told, as JSON: cudnn-frontend's own account of the "graph", its "score_mask" and its
  /// ragged "offsets", and the "memory" that execute() binds to each tensor's uid. The emulator lacks it.
  std::string describe(const Pointers& pointers) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace wg::kernels::cudnn
