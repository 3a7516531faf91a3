#include <algorithm>
#include <cmath>
#include <optional>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/core/allocator.h>
#include <widegrad/kernels/activation.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/fp8.h>

namespace wg::check {
namespace {

using kernels::Fp8;

constexpr Noise kNoNoise = {0, 0};

const char* fp8_name(Fp8 format) { return format == Fp8::e4m3 ? "e4m3" : "e5m2"; }

/// From the formats' definitions.
double fp8_value(Fp8 format, int code) {
  const int bits = format == Fp8::e4m3 ? 3 : 2, bias = format == Fp8::e4m3 ? 7 : 15;
  const int exponent = (code & 127) >> bits, mantissa = code % (1 << bits);
  double magnitude =
      std::ldexp(exponent == 0 ? 2 * mantissa : mantissa + (1 << bits), exponent - bias - bits);
  if (format == Fp8::e5m2 && exponent == 31) magnitude = mantissa == 0 ? INFINITY : NAN;
  if ((code & 127) == 127) magnitude = NAN;
  return code < 128 ? magnitude : -magnitude;
}

/// By searching the finite values.
double nearest_fp8(Fp8 format, double value) {
  if (std::isnan(value)) return value;
  int low = 0, high = format == Fp8::e4m3 ? 126 : 123;
  while (high - low > 1)
    (fp8_value(format, (low + high) / 2) <= std::abs(value) ? low : high) = (low + high) / 2;
  const double middle = (fp8_value(format, low) + fp8_value(format, high)) / 2;
  const bool down = std::abs(value) < middle || (std::abs(value) == middle && low % 2 == 0);
  return std::copysign(fp8_value(format, down ? low : high), value);
}

std::vector<double> values_of(const kernels::Fp8Matrix& x) {
  std::vector<double> values = x.codes.to_vector<double>();
  for (double& value : values) value = fp8_value(x.format, static_cast<int>(value));
  return values;
}

void expect_quantized(Trial& trial, const kernels::Quantized& got, const std::vector<double>& values,
                      int64_t columns, double peak) {
  const Fp8 format = got.plain.format;
  const float most = format == Fp8::e4m3 ? 448 : 57344, factor = most / std::max(float(peak), 1e-12F);
  for (const bool turned : {false, true}) {
    const kernels::Fp8Matrix& form = turned ? got.transposed : got.plain;
    const int64_t rows = std::ssize(values) / columns;
    const Shape shape = {turned ? columns : rows, round_up(turned ? rows : columns, 16)};
    std::vector<double> want(shape.numel());
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t row = i / columns, column = i % columns;
      want[turned ? column * shape[1] + row : row * shape[1] + column] =
          nearest_fp8(format, float(values[i]) * factor);
    }
    trial.expect(turned ? "transposed" : "plain",
                 Tensor::from_vector(values_of(form), form.codes.shape(), fp64, trial.device()), shape, fp64,
                 want, kNoNoise);
  }
  trial.expect("scale", got.plain.scale, {}, fp32, {1 / double(factor)}, {0, 0x1p-22});
}

double peak_of(const std::vector<double>& values) {
  return std::abs(std::ranges::max(values, {}, [](double value) { return std::abs(value); }));
}

void add_conversions(Table& table, Fp8 format) {
  table.add(fmt::format("every {} code", fp8_name(format)), [=](Trial& trial) {
    std::vector<double> codes(256), want(256);
    for (int code = 0; code < 256; ++code) want[code] = fp8_value(format, int(codes[code] = code));
    const Tensor values =
        kernels::decode({format, Tensor::from_vector(codes, {16, 16}, uint8, trial.device()),
                         Tensor::full({}, 1, fp32, trial.device())});
    trial.expect("values", Tensor::from_vector(values.to_vector<double>(), {256}, fp64, trial.device()),
                 {256}, fp64, want, kNoNoise);
  });
  table.add(fmt::format("every bf16 to {}", fp8_name(format)), [=](Trial& trial) {
    std::vector<double> all(65536);
    for (uint32_t bits = 0; bits < all.size(); ++bits) all[bits] = float_from_bits(bits << 16);
    const Operand x = trial.input({256, 256}, {bf16}, all);
    const Tensor peak = Tensor::full({1}, kernels::fp8_max(format), fp32, trial.device());
    expect_quantized(trial, kernels::quantize(format, x.tensor, {true, true, peak}), x.values, 256,
                     peak.item());
  });
  for (const double poison : {double(NAN), -double(INFINITY)}) {
    table.add(fmt::format("{} in {}", poison, fp8_name(format)), [=](Trial& trial) {
      std::vector<double> values = trial.dice.values(16 * 16);
      values[77] = poison;
      const Operand out = trial.output({16, 16}, {fp32});
      kernels::fill(out.tensor, 0);
      kernels::fp8_matmul_into(out.sink(),
                               kernels::quantize(format, trial.input({16, 16}, {bf16}, values).tensor).plain,
                               kernels::quantize(Fp8::e4m3, trial.input({16, 16}, {bf16}).tensor).plain);
      trial.expect("out", out, std::vector<double>(256, NAN));
    });
  }
}

void add_quantize(Table& table, Fp8 format, int64_t rows, int64_t columns, Form form, double deviation = 1) {
  table.add(
      fmt::format("[{}, {}] {} of size {} to {}", rows, columns, form, deviation, fp8_name(format)),
      [=](Trial& trial) {
        const Operand x = trial.input({rows, columns}, form, trial.dice.values(rows * columns, deviation));
        expect_quantized(trial, kernels::quantize(format, x.tensor, {true, true}), x.values, columns,
                         peak_of(x.values));
      });
}

void add_activation_peaks(Table& table, kernels::Activation kind, int64_t rows, int64_t width) {
  table.add(fmt::format("the peaks of activation {} on [{}, {}]", int(kind), rows, width), [=](Trial& trial) {
    const Tensor x = trial.input({rows, width}, {bf16}).tensor;
    const kernels::WithPeaks y = kernels::activate_with_peaks(kind, x);
    const Tensor dy = trial.input(y.value.shape(), {bf16}).tensor;
    for (const auto& [value, peaks] : {y, kernels::activate_backward_with_peaks(kind, {}, dy, x)}) {
      const std::vector<double> values = value.to_vector<double>();
      expect_quantized(trial, kernels::quantize(Fp8::e4m3, value, {true, true, peaks}), values, value.size(1),
                       peak_of(values));
    }
  });
}

void add_fp8_product(Table& table, Fp8 format, int64_t m, int64_t n, int64_t k, Form result,
                     std::optional<Form> with_bias = {}) {
  table.add(
      fmt::format("{}[{}, {}] @ e4m3[{}, {}].t{} to {}", fp8_name(format), m, k, n, k,
                  with_bias ? " + bias " + to_string(*with_bias) : "", result),
      [=](Trial& trial) {
        const kernels::Fp8Matrix a = kernels::quantize(format, trial.input({m, k}, {bf16}).tensor).plain;
        const kernels::Fp8Matrix b = kernels::quantize(Fp8::e4m3, trial.input({n, k}, {bf16}).tensor).plain;
        const Operand bias = with_bias ? trial.input({n}, *with_bias) : Operand();
        const std::vector<double> left = values_of(a), right = values_of(b);
        const double scale = double{a.scale.item()} * b.scale.item();
        const int64_t pitch = a.codes.size(1);
        std::vector<double> want(m * n);
        for (int64_t i = 0; i < m * n; ++i) {
          for (int64_t l = 0; l < k; ++l)
            want[i] += scale * left[i / n * pitch + l] * right[i % n * pitch + l];
          if (with_bias) want[i] += bias[i % n];
        }
        const Operand out = trial.output({m, n}, result);
        kernels::fp8_matmul_into(out.sink(), a, b, bias.tensor);
        // Between their additions in fp32, tensor cores keep 13 bits of an fp8 sum.
        trial.expect("out", out, want,
                     {std::sqrt(double(k) + 1), trial.device().is_cuda() ? 0x1p-8 : Noise().unit});
      });
}

void add_fixed_fp8(Table& table) {
  for (const Fp8 format : {Fp8::e4m3, Fp8::e5m2}) {
    add_conversions(table, format);
    add_quantize(table, format, 1, 1, {fp32});
    add_quantize(table, format, 259, 72, {bf16}, 1e-6);
    add_quantize(table, format, 37, 131, {fp16, ragged}, 300);
    add_quantize(table, format, 16, 16, {bf16, shifted}, 0);
    add_fp8_product(table, format, 7, 48, 64, {bf16}, Form{bf16});
    add_fp8_product(table, format, 48, 32, 300, adding(fp32));
    add_fp8_product(table, format, 32, 16, 100, adding(bf16));
    add_fp8_product(table, format, 5, 16, 16, {fp16}, Form{fp16, shifted});
    add_fp8_product(table, format, 9, 16, 32, {fp32}, Form{fp32});
    add_fp8_product(table, format, 9, 13, 21, adding(fp32, padded));
  }
  add_quantize(table, Fp8::e4m3, 96, 768, {bf16});
  for (const auto kind :
       {kernels::Activation::gelu, kernels::Activation::swiglu, kernels::Activation::geglu}) {
    add_activation_peaks(table, kind, 131, 80);
    add_activation_peaks(table, kind, 3, 10);
  }
}

void add_random_fp8(Table& table, Dice& dice) {
  const Fp8 format = dice.pick({Fp8::e4m3, Fp8::e5m2});
  const int64_t m = dice.size(40), k = dice.size(40);
  if (dice.flip()) return add_quantize(table, format, m, k, dice.input());
  const int64_t n = dice.pick<int64_t>({16, 32, 11});
  const Form result = dice.sink();
  add_fp8_product(table, format, m, n, k, result,
                  dice.flip() ? std::optional(Form{result.dtype}) : std::nullopt);
}

}  // namespace

const Family kFp8 = {"fp8", add_fixed_fp8, add_random_fp8};

}  // namespace wg::check
