#include <cmath>
#include <limits>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/core/allocator.h>

namespace wg::check {
namespace {

constexpr double kUnwritten = std::numeric_limits<double>::quiet_NaN();
constexpr double kUnbounded = std::numeric_limits<double>::infinity();

Strides layout_strides(const Shape& shape, Layout layout) {
  Strides strides = shape;
  int64_t step = layout == spaced ? 2 : 1;
  const int last = shape.rank() - 1;
  for (int i = last; i >= 0; --i) {
    const int dim = layout == transposed && last > 0 && i >= last - 1 ? 2 * last - 1 - i : i;
    strides[dim] = step;
    step *= shape[dim];
    if (i == last && layout == padded) step = round_up(step + 1, 8);
    if (i == last && layout == ragged) step += 3;
  }
  return strides;
}

/// Gaps hold NaN, or this value in a dtype that has none.
double gap_value(DType dtype) { return is_float(dtype) || dtype == fp64 ? kUnwritten : 113; }

bool same_value(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

}  // namespace

std::string to_string(const Form& form) {
  constexpr const char* kLayouts[] = {"", " shifted", " padded", " ragged", " transposed", " spaced"};
  return to_string(form.dtype) + kLayouts[static_cast<int>(form.layout)] + (form.add ? " adding" : "");
}

int64_t Dice::between(int64_t low, int64_t high) {
  return low + key_.bits(draws_++).word[0] % (high - low + 1);
}

Shape Dice::shape(int min_rank, int max_rank) {
  Shape shape;
  for (int64_t i = between(min_rank, max_rank); i > 0; --i) {
    shape = shape.inserted(-1, i == 1 ? size(70) : between(1, 6));
  }
  return shape;
}

Shape Dice::broadcastable_to(const Shape& shape) {
  Shape small = shape;
  for (int dim = 0; dim < shape.rank(); ++dim) {
    if (between(0, 2) == 0) small[dim] = 1;
  }
  while (small.rank() > 0 && between(0, 3) == 0) small = small.without(0);
  return small;
}

std::vector<double> Dice::values(int64_t count, double deviation, double mean) {
  std::vector<double> values(count);
  for (double& value : values) {
    double sum = -2;
    for (const uint32_t word : key_.bits(draws_++).word) sum += word * 0x1p-32;
    value = mean + deviation * std::sqrt(3.0) * sum;
  }
  return values;
}

double rounding_error(DType dtype) {
  return dtype == bf16 ? 0x1p-8 : dtype == fp16 ? 0x1p-11 : dtype == fp32 ? 0x1p-24 : 0;
}

double round_to(DType dtype, double value) {
  return visit_dtype(dtype, [&]<class T>(T) { return convert<double>(convert<T>(value)); });
}

int64_t broadcast_source(int64_t index, const Shape& full, const Shape& small) {
  int64_t source = 0, step = 1;
  for (int dim = -1; dim >= -small.rank(); --dim) {
    source += index % full[dim] % small[dim] * step;
    index /= full[dim];
    step *= small[dim];
  }
  return source;
}

double slope(const std::function<double(double)>& f, double x) {
  constexpr double kStep = 0x1p-26;
  return (f(x + kStep) - f(x - kStep)) / (2 * kStep);
}

Operand Trial::input(const Shape& shape, Form form, std::vector<double> values) const {
  const Strides strides = layout_strides(shape, form.layout);
  const int64_t offset = form.layout == shifted ? 1 : 0;
  std::vector<int64_t> places = {offset};
  for (int dim = 0; dim < shape.rank(); ++dim) {
    const int64_t size = shape[dim], stride = strides[dim];
    std::vector<int64_t> finer;
    for (const int64_t place : places) {
      for (int64_t i = 0; i < size; ++i) finer.push_back(place + i * stride);
    }
    places = std::move(finer);
  }
  // The memory ends with the last element, so a memory checker sees any access past it.
  std::vector<double> flat(places.empty() ? offset : places.back() + 1, gap_value(form.dtype));
  for (size_t i = 0; i < values.size(); ++i) flat[places[i]] = values[i] = round_to(form.dtype, values[i]);
  const Tensor memory = Tensor::from_vector(flat, {std::ssize(flat)}, form.dtype, device_);
  return {memory.as_strided(shape, strides, offset), std::move(values), form.add, memory, std::move(places)};
}

Operand Trial::output(const Shape& shape, Form form) {
  return form.add ? input(shape, form)
                  : input(shape, form, std::vector(shape.numel(), gap_value(form.dtype)));
}

void Trial::expect(std::string_view what, const Operand& out, std::vector<double> reference, Noise noise) {
  const double gap = gap_value(out.tensor.dtype());
  std::vector<double> flat = out.memory.to_vector<double>(), got;
  for (const int64_t place : out.places) got.push_back(std::exchange(flat[place], gap));
  for (size_t i = 0; i < flat.size(); ++i) {
    if (!same_value(flat[i], gap))
      return note({kUnbounded, 0, fmt::format("{}: wrote to the gap at {}", what, i)});
  }
  if (out.add) {
    for (size_t i = 0; i < reference.size(); ++i) reference[i] += out.values[i];
    noise.terms += 1;
  }
  compare(what, got, out.tensor.dtype(), reference, noise);
}

void Trial::expect(std::string_view what, const Tensor& got, const Shape& shape, DType dtype,
                   const std::vector<double>& reference, Noise noise) {
  if (got.shape() != shape || got.dtype() != dtype || got.device() != device_) {
    return note({kUnbounded, 0, fmt::format("{}: got {}, expected {}{}", what, describe(got), dtype, shape)});
  }
  compare(what, got.to_vector<double>(), dtype, reference, noise);
}

void Trial::compare(std::string_view what, const std::vector<double>& got, DType dtype,
                    const std::vector<double>& reference, Noise noise) {
  WG_ENSURE(got.size() == reference.size(), "{}: the reference has the wrong size", what);
  const double tolerance = rounding_error(dtype) + noise.unit;
  // Values under this size have an absolute error: that of their terms, or of a subnormal.
  const double subnormal_error = dtype == fp16 ? 0x1p-25 : std::numeric_limits<float>::min();
  const double smallest = (noise.unit * noise.terms + subnormal_error) / std::max(tolerance, 0x1p-53);
  double worst = 0;
  size_t at = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    if (same_value(got[i], reference[i])) continue;
    double error = std::abs(got[i] - reference[i]) / (std::abs(reference[i]) + smallest);
    if (std::isnan(error)) error = kUnbounded;
    if (error > worst) {
      worst = error;
      at = i;
    }
  }
  if (got.empty()) return;
  note(
      {worst, tolerance, fmt::format("{}[{}] is {:.9g}, expected {:.9g}", what, at, got[at], reference[at])});
}

void Trial::note(Outcome outcome) {
  const auto share = [](const Outcome& o) { return o.error == 0 ? 0 : o.error / o.tolerance; };
  if (outcome_.detail.empty() || share(outcome) > share(outcome_)) outcome_ = std::move(outcome);
}

}  // namespace wg::check
