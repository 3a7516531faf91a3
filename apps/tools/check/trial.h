// What a family of cases is written with: operands in any layout, and their comparison with a reference.
#pragma once

#include <initializer_list>
#include <utility>

#include <widegrad/apps/tools/check/cases.h>
#include <widegrad/core/random.h>
#include <widegrad/kernels/sink.h>

namespace wg::check {

using enum DType;

enum class Layout {
  dense,
  shifted,     ///< Contiguous, but one element past an aligned address.
  padded,      ///< Rows start on multiples of 8 elements, with a gap after each.
  ragged,      ///< Rows have a gap of 3 elements, so most are misaligned.
  transposed,  ///< The last two dimensions are stored swapped.
  spaced,      ///< Every other element.
};
using enum Layout;

/// How an operand is stored, and whether a sink adds.
struct Form {
  DType dtype = fp32;
  Layout layout = dense;
  bool add = false;
};

constexpr Form adding(DType dtype, Layout layout = dense) { return {dtype, layout, true}; }

std::string to_string(const Form& form);

/// A seeded source of choices and values.
class Dice {
 public:
  explicit Dice(RandomKey key) : key_(key) {}

  /// From `low` to `high`, inclusive.
  int64_t between(int64_t low, int64_t high);
  bool flip() { return between(0, 1) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  /// From 1 to about `most`. A multiple of 8 half of the time, since kernels treat those differently.
  int64_t size(int64_t most) { return flip() ? between(1, most) : 8 * between(1, (most + 7) / 8); }
  Shape shape(int min_rank, int max_rank);
  /// `shape` with some sizes set to 1 and some leading dimensions dropped.
  Shape broadcastable_to(const Shape& shape);
  DType dtype() { return pick({fp32, bf16, fp16}); }
  Layout layout() { return flip() ? dense : pick({shifted, padded, ragged, transposed, spaced}); }
  /// A layout whose last dimension has stride 1.
  Layout row_layout() { return pick({dense, shifted, padded, ragged}); }
  Form input() { return {dtype(), layout()}; }
  Form sink() { return {dtype(), layout(), flip()}; }
  /// Bell-shaped, within 3.5 deviations of the mean.
  std::vector<double> values(int64_t count, double deviation = 1, double mean = 0);

 private:
  RandomKey key_;
  int64_t draws_ = 0;
};

/// A tensor, with what it held when it was made. The gaps of its layout hold NaN.
struct Operand {
  Tensor tensor;
  std::vector<double> values;  ///< Row-major, and exact in the tensor's dtype.
  bool add = false;
  Tensor memory;                ///< Flat, gaps included.
  std::vector<int64_t> places;  ///< Where in `memory` each value is.

  double operator[](int64_t i) const { return values[i]; }
  Sink sink() const { return {tensor, add}; }
};

/// How far fp32 arithmetic may stray before the final rounding: unit * (|reference| + terms).
struct Noise {
  /// The size of the terms that a result is the sum of, which stays when they cancel.
  double terms = 1;
  /// 64 fp32 ulps, or 1/512 of a rounding to bf16.
  double unit = 0x1p-17;
};

/// One run of a case.
class Trial {
 public:
  Trial(Device device, RandomKey key) : dice(key), device_(device) {}

  Device device() const { return device_; }
  const Outcome& outcome() const { return outcome_; }

  Operand input(const Shape& shape, Form form, std::vector<double> values) const;
  Operand input(const Shape& shape, Form form) { return input(shape, form, dice.values(shape.numel())); }
  /// Holds random values if the sink adds, and otherwise NaN, which the kernel must not read.
  Operand output(const Shape& shape, Form form);

  /// `out` now holds `reference`, plus its old values if it adds, and its gaps are untouched.
  void expect(std::string_view what, const Operand& out, std::vector<double> reference, Noise noise = {});
  /// The same for a tensor that a kernel returned.
  void expect(std::string_view what, const Tensor& got, const Shape& shape, DType dtype,
              const std::vector<double>& reference, Noise noise = {});

  Dice dice;

 private:
  void compare(std::string_view what, const std::vector<double>& got, DType dtype,
               const std::vector<double>& reference, Noise noise);
  void note(Outcome outcome);

  Device device_;
  Outcome outcome_;
};

/// Of a matrix product with so many terms, whose result is in `dtype`.
Noise product_noise(const Trial& trial, double depth, bool has_bias, DType dtype);

/// The largest relative error of rounding to `dtype`.
double rounding_error(DType dtype);
double round_to(DType dtype, double value);

/// The index in `small` of the element that broadcasts to element `index` of `full`.
int64_t broadcast_source(int64_t index, const Shape& full, const Shape& small);

/// The derivative of `f` at `x`, by central differences.
double slope(const std::function<double(double)>& f, double x);

/// Collects one family's cases.
struct Table {
  void add(std::string name, std::function<void(Trial&)> body);

  std::string family;
  RandomKey key;
  std::vector<Case>& cases;
};

struct Family {
  const char* name;
  void (*add_fixed)(Table&);
  void (*add_random)(Table&, Dice&);
};

extern const Family kCopy, kElementwise, kReduce, kRandom, kEmbedding, kActivation, kSoftmax, kNorm, kRotary,
    kMatmul, kAttention, kExact, kTopk, kFp8, kConvolution, kDeltaRule, kGroups, kFusedMatmul, kGatedProduct;

}  // namespace wg::check

template <>
struct fmt::formatter<wg::check::Form> : wg::detail::FormatAsString<wg::check::Form> {};
