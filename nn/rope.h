// Rotary positions: how fast each pair of a head turns, the ways to stretch that to a longer context, and the
// table of the angles.
#pragma once

#include <variant>

#include <widegrad/core/json.h>
#include <widegrad/core/tensor.h>

namespace wg::nn {

/// Every pair turns `factor` times slower.
struct LinearScaling {
  double factor = 1;

  bool operator==(const LinearScaling&) const = default;
};

/// Slow pairs turn `factor` times slower, and fast ones as before.
struct Llama3Scaling {
  double factor = 8;
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;
  int64_t original_context_length = 8192;

  bool operator==(const Llama3Scaling&) const = default;
};

/// Pairs that made fewer than `beta_slow` turns in the original context turn `factor` times slower, and those
/// that made more than `beta_fast` as before.
struct YarnScaling {
  double factor = 1;
  int64_t original_context_length = 0;
  double beta_fast = 32, beta_slow = 1;
  bool truncate = true;  ///< The ramp between the two begins and ends at whole pairs.
  /// Multiplies q and k. The default is 1 + 0.1 ln(factor) or, with both weights for that logarithm, the
  /// ratio of what they give.
  std::optional<double> attention_factor = {}, mscale = {}, mscale_all_dim = {};

  bool operator==(const YarnScaling&) const = default;
};

/// LongRoPE: each pair is slowed by a factor of its own, which is another in a text longer than the original
/// context.
struct LongScaling {
  std::vector<double> short_factor, long_factor;
  int64_t original_context_length = 0;
  std::optional<double> factor = {};  ///< The default is the context over the original one.
  /// Multiplies q and k. The default is sqrt(1 + ln(factor) / ln(original_context_length)).
  std::optional<double> attention_factor = {};

  bool operator==(const LongScaling&) const = default;
};

using RopeScaling = std::variant<LinearScaling, Llama3Scaling, YarnScaling, LongScaling>;

struct Rope {
  int64_t size = 0;      ///< The elements at the start of a head that turn.
  double theta = 10000;  ///< Unscaled, pair i turns by theta^(-2i / size) per position.
  std::optional<RopeScaling> scaling = {};
  int64_t context_length = 0;  ///< For LongScaling's default factor.

  /// Refuses a value that is out of range, by its name.
  void validate() const;
  /// Each pair's angle per position, in a text of this length.
  std::vector<double> frequencies(int64_t length = 0) const;
  /// What the cosines and sines are multiplied by.
  double magnitude() const;
  /// The length past which a text has other frequencies, if there is one.
  std::optional<int64_t> longest_short_text() const;

  bool operator==(const Rope&) const = default;
};

/// RoPE's cosines and sines, made on the device once and extended when a longer sequence comes.
class RotaryTable {
 public:
  explicit RotaryTable(const Rope& rope);
  /// To turn only the start of a head, give that size.
  RotaryTable(int64_t head_dim, double theta) : RotaryTable(Rope{head_dim, theta}) {}
  /// Pair i turns by frequencies[i] per position.
  explicit RotaryTable(std::vector<double> frequencies) : short_{std::move(frequencies)} {}

  /// The rows for positions [begin, end) of a text that ends there, or else has `length` tokens.
  Tensor rows(int64_t begin, int64_t end, Device device, int64_t length = 0);
  std::optional<int64_t> longest_short_text() const { return longest_short_text_; }

 private:
  struct Angles {
    std::vector<double> frequencies;
    /// Each is at least twice as long as the one before, which stays because a captured graph may read it.
    std::vector<Tensor> tables = {};
  };

  Angles short_, long_;
  double magnitude_ = 1;
  std::optional<int64_t> longest_short_text_;
};

enum class Spelling : uint8_t { own, transformers };

/// An object with the fields and a "type": "linear", "llama3", "yarn" or "longrope".
Json to_json(const RopeScaling& scaling, Spelling spelling = Spelling::own);
/// Reads either spelling. None for null and for the type "default". An original context that is not given is
/// `context_length`. Refuses an unknown type or key.
std::optional<RopeScaling> read_rope_scaling(const Json& json, int64_t context_length);

}  // namespace wg::nn
