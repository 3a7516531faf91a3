#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include <widegrad/apps/tools/check/activation.h>
#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/core/allocator.h>
#include <widegrad/kernels/activation.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/fp8.h>
#include <widegrad/kernels/norm.h>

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
    const Tensor peak = Tensor::full({}, kernels::fp8_max(format), fp32, trial.device());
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

/// `outlier` goes into a row that a guess does not read.
void add_guess(Table& table, Fp8 format, Form form, double outlier) {
  table.add(fmt::format("a guess at {} to {}, with an outlier of {}", form, fp8_name(format), outlier),
            [=](Trial& trial) {
              constexpr int64_t kRows = 531, kColumns = 72;
              std::vector<double> values = trial.dice.values(kRows * kColumns), sampled, totals(kColumns);
              values[519 * kColumns + 70] = outlier;
              const Operand x = trial.input({kRows, kColumns}, form, values),
                            sums = trial.output({kColumns}, adding(fp32));
              for (int64_t i = 0; i < kRows * kColumns; ++i) {
                if (i / kColumns % 16 == 0) sampled.push_back(x[i]);
                totals[i % kColumns] += x[i];
              }
              const kernels::Quantized got =
                  kernels::quantize(format, x.tensor, {true, true, {}, true, sums.sink()});
              trial.expect("sums", sums, totals, {std::sqrt(kRows)});
              if (!std::isfinite(outlier)) return trial.expect("scale", got.plain.scale, {}, fp32, {NAN});
              expect_quantized(
                  trial, got, x.values, kColumns,
                  std::max(peak_of(x.values), (format == Fp8::e4m3 ? 2 : 64) * peak_of(sampled)));
            });
}

/// Both forms hold the same codes, which are `want` after one rounding to their format.
void expect_rounded(Trial& trial, std::string_view what, const kernels::Quantized& got,
                    std::vector<double> want, int64_t columns) {
  const Fp8 format = got.plain.format;
  const int64_t rows = std::ssize(want) / columns, pitch = round_up(columns, 16),
                turned_pitch = round_up(rows, 16);
  const std::vector<double> plain = values_of(got.plain), turned = values_of(got.transposed);
  const double scale = got.plain.scale.item();
  std::vector<double> values, turned_values;
  for (int64_t i = 0; i < rows * columns; ++i) {
    values.push_back(plain[i / columns * pitch + i % columns]);
    turned_values.push_back(turned[i % columns * turned_pitch + i / columns]);
    // The error of fp32 arithmetic may tip a rounding. The reference is held to the range, which it has to
    // fit.
    const double exact = want[i] / scale, slack = 0x1p-17 * (std::abs(want[i]) + 1) / scale;
    const bool fits = std::abs(exact) <= kernels::fp8_max(format) + slack;
    want[i] =
        !fits ? exact
              : std::clamp(values[i], nearest_fp8(format, exact - slack), nearest_fp8(format, exact + slack));
  }
  const Shape shape = {rows * columns};
  trial.expect(what, Tensor::from_vector(values, shape, fp64, trial.device()), shape, fp64, want, kNoNoise);
  trial.expect("transposed", Tensor::from_vector(turned_values, shape, fp64, trial.device()), shape, fp64,
               values, kNoNoise);
  // The padding is zeros.
  const auto total = [](const std::vector<double>& all) {
    return std::transform_reduce(all.begin(), all.end(), 0.0, std::plus(),
                                 [](double v) { return std::abs(v); });
  };
  trial.expect("padding",
               Tensor::from_vector(std::vector{total(plain), total(turned)}, {2}, fp64, trial.device()), {2},
               fp64, {total(values), total(values)}, kNoNoise);
}

void add_activation_in_fp8(Table& table, kernels::Activation kind, int64_t rows, int64_t width, Form form) {
  table.add(
      fmt::format("{} of [{}, {}] {} in fp8", activation_name(kind), rows, width, form), [=](Trial& trial) {
        const int64_t in_width = is_gated(kind) ? 2 * width : width;
        std::vector<double> values = trial.dice.values(rows * in_width);
        values.back() = values[values.size() - width] = values[values.size() - 1 - in_width + width] =
            20;  // beats a guess
        const Operand x = trial.input({rows, in_width}, form, values), dy = trial.input({rows, width}, form);
        const ExactActivation exact = exact_activation(kind, width, x.values, dy.values);
        const Operand dbias = trial.output({in_width}, adding(fp32));
        expect_rounded(trial, "y", kernels::quantize(Fp8::e4m3, {x.tensor, kind}, {true, true, {}, true}),
                       exact.y, width);
        for (const Sink& sums : {Sink(), dbias.sink()}) {
          expect_rounded(
              trial, "dx",
              kernels::quantize(Fp8::e5m2, {x.tensor, kind, dy.tensor}, {true, true, {}, true, sums}),
              exact.dx, in_width);
        }
        trial.expect("dbias", dbias, exact.dbias, {std::sqrt(rows)});
      });
}

void add_norm_in_fp8(Table& table, kernels::NormKind kind, int64_t rows, int64_t width, Form form,
                     bool affine) {
  const bool centered = kind == kernels::NormKind::layer;
  table.add(fmt::format("{} norm [{}, {}] {}{} in fp8", centered ? "layer" : "rms", rows, width, form,
                        affine ? "" : ", with no gain,"),
            [=](Trial& trial) {
              const Operand gain = trial.input({width}, form), bias = trial.input({width}, form);
              const auto reach = [&](int64_t i) {
                return std::sqrt(width) * (affine ? std::abs(gain[i]) : 1) + (affine ? std::abs(bias[i]) : 0);
              };
              int64_t widest = 0;
              for (int64_t i = 0; i < width; ++i) widest = reach(i) > reach(widest) ? i : widest;
              // The first row all but reaches the bound.
              std::vector<double> values = trial.dice.values(rows * width), want;
              values[widest] = 1e4;
              const Operand x = trial.input({rows, width}, form, values);
              for (int64_t first = 0; first < rows * width; first += width) {
                double mean = 0, variance = 1e-3F;
                for (int64_t i = 0; centered && i < width; ++i) mean += x[first + i] / double(width);
                for (int64_t i = 0; i < width; ++i)
                  variance += std::pow(x[first + i] - mean, 2) / double(width);
                for (int64_t i = 0; i < width; ++i) {
                  const double unit = (x[first + i] - mean) / std::sqrt(variance);
                  want.push_back(affine ? unit * gain[i] + bias[i] : unit);
                }
              }
              const kernels::Fp8Matrix codes = kernels::norm({kind,
                                                              1e-3F,
                                                              x.tensor,
                                                              {},
                                                              affine ? gain.tensor : Tensor(),
                                                              affine ? bias.tensor : Tensor(),
                                                              {},
                                                              true})
                                                   .codes;
              expect_rounded(trial, "y", {codes, kernels::transposed(codes)}, want, width);
              trial.expect("scale", codes.scale, {}, fp32, {reach(widest) / 448}, {0, 0x1p-21});
            });
}

void add_fp8_product(Table& table, Fp8 format, int64_t m, int64_t n, int64_t k, Form result,
                     std::optional<Form> with_bias = {}, bool with_addend = false) {
  table.add(
      fmt::format("{}[{}, {}] @ e4m3[{}, {}].t{}{} to {}", fp8_name(format), m, k, n, k,
                  with_bias ? " + bias " + to_string(*with_bias) : "", with_addend ? " + addend" : "",
                  result),
      [=](Trial& trial) {
        const kernels::Fp8Matrix a = kernels::quantize(format, trial.input({m, k}, {bf16}).tensor).plain;
        const kernels::Fp8Matrix b = kernels::quantize(Fp8::e4m3, trial.input({n, k}, {bf16}).tensor).plain;
        const Operand bias = with_bias ? trial.input({n}, *with_bias) : Operand();
        const std::vector<double> left = values_of(a), right = values_of(b);
        const double scale = double{a.scale.item()} * b.scale.item();
        const int64_t pitch = a.codes.size(1);
        const Operand addend = with_addend ? trial.input({m, n}, {result.dtype}) : Operand();
        std::vector<double> want = with_addend ? addend.values : std::vector<double>(m * n);
        for (int64_t i = 0; i < m * n; ++i) {
          for (int64_t l = 0; l < k; ++l)
            want[i] += scale * left[i / n * pitch + l] * right[i % n * pitch + l];
          if (with_bias) want[i] += bias[i % n];
        }
        const Operand out = trial.output({m, n}, result);
        kernels::fp8_matmul_into(out.sink(), a, b, bias.tensor, addend.tensor);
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
    add_fp8_product(table, format, 11, 32, 48, {bf16}, Form{bf16}, true);
    add_fp8_product(table, format, 11, 32, 48, adding(fp32), {}, true);
    for (const double outlier : {1.0, -1000.0, double(INFINITY)}) add_guess(table, format, {bf16}, outlier);
    add_guess(table, format, {fp32, shifted}, 5000);
  }
  add_quantize(table, Fp8::e4m3, 96, 768, {bf16});
  for (const auto kind :
       {kernels::Activation::gelu, kernels::Activation::swiglu, kernels::Activation::geglu}) {
    add_activation_in_fp8(table, kind, 259, 88, {bf16});
    add_activation_in_fp8(table, kind, 19, 16, {bf16});
    add_activation_in_fp8(table, kind, 3, 10, {bf16});
    add_activation_in_fp8(table, kind, 5, 16, {fp16});
  }
  for (const auto kind : {kernels::NormKind::layer, kernels::NormKind::rms}) {
    add_norm_in_fp8(table, kind, 19, 48, {bf16}, true);
    add_norm_in_fp8(table, kind, 3, 1536, {bf16}, true);
    add_norm_in_fp8(table, kind, 2, 4112, {fp32}, true);
    add_norm_in_fp8(table, kind, 1, 16, {fp16, shifted}, false);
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
