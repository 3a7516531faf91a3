#include <algorithm>
#include <cmath>

#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/cuda/product.h>
#include <widegrad/kernels/random.h>

namespace wg::kernels::cuda {
namespace {

/// The rows and columns of the result that are compared.
constexpr int64_t kSide = 8;

/// Up to `most` evenly spaced indices of a dimension, the last among them.
Tensor sample_along(const Tensor& x, int dim, int64_t most) {
  const int64_t last = x.size(dim) - 1, count = std::min(last + 1, most),
                step = count > 1 ? last / (count - 1) : 1;
  return x.as_strided(x.shape().with(dim, count), x.strides().with(dim, step * x.stride(dim)),
                      (last - step * (count - 1)) * x.stride(dim));
}

/// Two matrices of a batch, cut down to so many rows and columns, on the CPU.
class MatrixSample {
 public:
  MatrixSample(const Tensor& x, int64_t rows, int64_t columns, const Fp8Matrix& fp8 = {}) {
    const Tensor sample = clone(sample_along(sample_along(sample_along(x, 0, 2), 1, rows), 2, columns));
    shape = sample.shape();
    values_ = sample.to_vector();
    if (!fp8.scale.defined()) return;
    const float scale = fp8.scale.item();
    for (float& value : values_) value = scale * fp8_decode(fp8.format, static_cast<uint8_t>(value));
  }
  const float* row(int64_t matrix, int64_t index) const {
    return &values_[(matrix * shape[1] + index) * shape[2]];
  }

  bool is_finite_and_not_zero() const {
    return std::ranges::all_of(values_, [](float x) { return std::isfinite(x); }) &&
           std::ranges::any_of(values_, [](float x) { return x != 0; });
  }

  Shape shape;

 private:
  std::vector<float> values_;
};

/// What fp8's tensor cores may lose. They cut each term to 13 bits below the largest value that they hold,
/// and hand their sum on in fp32 after 128 terms.
double fp8_drift(const float* left, const float* right, int64_t depth) {
  constexpr int64_t kRun = 128;
  double drift = 0;
  for (int64_t begin = 0; begin < depth; begin += kRun) {
    double sum = 0, largest = 0;
    for (int64_t i = begin; i < std::min(begin + kRun, depth); ++i) {
      const double term = double{left[i]} * right[i];
      sum += term;
      largest = std::max({largest, std::abs(term), std::abs(sum)});
    }
    drift += kRun * 0x1p-13 * largest;
  }
  return drift;
}

double gelu_of(double x) { return x / (1 + std::exp(-1.5957691216 * x * (1 + 0.044715 * x * x))); }

}  // namespace

Product with_telling_operands(Product product) {
  const int64_t depth = product.a.size(2);
  if (!product.addend.defined() &&
      MatrixSample(product.a, kSide, depth, product.fp8_a).is_finite_and_not_zero() &&
      MatrixSample(product.b.t(), kSide, depth, product.fp8_b).is_finite_and_not_zero()) {
    return product;
  }
  uint64_t seed = 0;
  for (Tensor* x : {&product.a, &product.b}) {
    Tensor values = Tensor::empty({x->extent()}, product.is_fp8() ? DType::bf16 : x->dtype(), x->device());
    fill_normal(values, RandomKey(++seed), 0,
                std::pow(static_cast<float>(depth), -0.25F));  // sums of about 1
    if (product.is_fp8()) {
      Fp8Matrix& fp8 = x == &product.a ? product.fp8_a : product.fp8_b;
      fp8 = quantize(fp8.format, values.view(fp8.codes.shape())).plain;
      values = fp8.codes;
    }
    *x = values.as_strided(x->shape(), x->strides());
  }
  return product;
}

std::string product_mismatch(const Product& product, int times) {
  const int64_t depth = product.a.size(2);
  const Tensor& out = product.out.tensor;
  const MatrixSample a(product.a, kSide, depth, product.fp8_a), b(product.b.t(), kSide, depth, product.fp8_b),
      got(out, kSide, kSide);
  const auto sample_of = [&](const Tensor& x) { return x.defined() ? MatrixSample(x, kSide, kSide) : got; };
  const MatrixSample before_gelu = sample_of(product.before_gelu), addend = sample_of(product.addend);
  std::vector<float> bias(kSide);
  if (product.bias.defined()) bias = clone(sample_along(product.bias, 0, kSide)).to_vector();

  // A few roundings of the result, and values that are too small for the dtype.
  const double rounding = for_float("a product's check", out.dtype(), 0x1p-20, 0x1p-6, 0x1p-9);
  const double tiny = out.dtype() == DType::fp16 ? 0x1p-22 : 1e-30,
               huge = out.dtype() == DType::fp16 ? 6e4 : 1e38;
  for (int64_t at = 0; at < got.shape.numel(); ++at) {
    const int64_t column = at % got.shape[2], row = at / got.shape[2] % got.shape[1];
    const int64_t matrix = at / got.shape[2] / got.shape[1];
    const float *left = a.row(matrix, row), *right = b.row(matrix, column);
    const double added = product.addend.defined() ? addend.row(matrix, row)[column] : 0;
    double sum = bias[column] + added, magnitude = std::abs(sum), lowest = sum, highest = sum;
    for (int64_t i = 0; i < depth; ++i) {
      const double term = double{product.alpha} * left[i] * right[i];
      sum += term;
      magnitude += std::abs(term);
      lowest = std::min(lowest, sum);
      highest = std::max(highest, sum);
    }
    sum *= times;
    magnitude *= times;
    // A sum that overflows its dtype proves nothing.
    if (!(magnitude < huge)) continue;
    // Tensor cores truncate each term to the running sum's precision, so the losses need not cancel. Wherever
    // k is split, no running sum exceeds the range of this one.
    const double drift = 0x1p-16 * magnitude +
                         0x1p-23 * static_cast<double>(times * depth) * (highest - lowest) +
                         (product.is_fp8() ? times * fp8_drift(left, right, depth) : 0);
    const double allowed =
        rounding * (std::abs(sum) + std::abs(bias[column]) + std::abs(added)) + drift + tiny;
    const double value = got.row(matrix, row)[column], input = before_gelu.row(matrix, row)[column];
    const auto differs = [](double x, double expected, double margin) {
      return std::abs(x - expected) <= margin ? ""
                                              : fmt::format("it gave {:g} in place of {:g}", x, expected);
    };
    // The epilogues may use the GPU's tanh instruction, which has 11 good bits.
    const double coarse = 2 * allowed + 0x1p-10 * std::abs(sum), step = 0x1p-20;
    std::string fault =
        product.epilogue == Epilogue::gelu_backward
            ? differs(value, sum * (gelu_of(input + step) - gelu_of(input - step)) / (2 * step), 2 * coarse)
            : differs(product.epilogue == Epilogue::gelu ? input : value, sum, allowed);
    if (fault.empty() && product.epilogue == Epilogue::gelu) fault = differs(value, gelu_of(sum), coarse);
    if (!fault.empty()) return fault;
  }
  return {};
}

}  // namespace wg::kernels::cuda
