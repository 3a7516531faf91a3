// The built-in elementwise functors. Each holds its op as data, so the whole family is a handful of kernels.
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/elementwise.h>
#include <widegrad/kernels/exact.h>
#include <widegrad/kernels/map.h>

namespace wg::kernels {
namespace {

WG_HOST_DEVICE float logistic(float x) { return 1 / (1 + expf(-x)); }

struct UnaryValue {
  Unary op;
  WG_HOST_DEVICE float operator()(float x) const {
    switch (op) {
      case Unary::exp:
        return expf(x);
      case Unary::log:
        return logf(x);
      case Unary::sqrt:
        return sqrtf(x);
      case Unary::rsqrt:
        return 1 / sqrtf(x);
      case Unary::tanh:
        return tanhf(x);
      case Unary::sigmoid:
        return logistic(x);
      case Unary::relu:
        return x < 0 ? 0 : x;
      case Unary::silu:
        return x * logistic(x);
      case Unary::abs:
        return fabsf(x);
      case Unary::sin:
        return sinf(x);
      case Unary::log_sigmoid:
        return fminf(x, 0) - log1pf(expf(-fabsf(x)));
      case Unary::softplus:
        return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
      default:
        return cosf(x);
    }
  }
};

struct UnaryGradient {
  Unary op;
  WG_HOST_DEVICE float operator()(float dy, float x) const {
    switch (op) {
      case Unary::exp:
        return dy * expf(x);
      case Unary::log:
        return dy / x;
      case Unary::sqrt:
        return dy * 0.5F / sqrtf(x);
      case Unary::rsqrt:
        return dy * -0.5F / (x * sqrtf(x));
      case Unary::tanh:
        return dy * 4 * logistic(2 * x) * logistic(-2 * x);
      case Unary::sigmoid:
        return dy * logistic(x) * logistic(-x);
      case Unary::relu:
        return x > 0 ? dy : 0;
      case Unary::silu:
        return dy * logistic(x) * (1 + x * logistic(-x));
      case Unary::abs:
        return x > 0 ? dy : x < 0 ? -dy : 0;
      case Unary::sin:
        return dy * cosf(x);
      case Unary::log_sigmoid:
        return dy * logistic(-x);
      case Unary::softplus:
        return dy * logistic(x);
      default:
        return dy * -sinf(x);
    }
  }
};

struct BinaryValue {
  Binary op;
  WG_HOST_DEVICE float operator()(float a, float b) const {
    switch (op) {
      case Binary::add:
        return a + b;
      case Binary::subtract:
        return a - b;
      case Binary::multiply:
        return a * b;
      case Binary::divide:
        return a / b;
      // Unlike fmaxf and fminf, these keep a NaN on either side: only then does neither comparison hold.
      case Binary::maximum:
        return a >= b ? a : a < b ? b : a + b;
      case Binary::minimum:
        return a <= b ? a : a > b ? b : a + b;
      default:
        return powf(a, b);
    }
  }
};

struct BinaryGradient {
  Binary op;
  bool first;  // with respect to a, or else to b
  WG_HOST_DEVICE float operator()(float dy, float a, float b) const {
    switch (op) {
      case Binary::add:
        return dy;
      case Binary::subtract:
        return first ? dy : -dy;
      case Binary::multiply:
        return dy * (first ? b : a);
      case Binary::divide:
        return first ? dy / b : -(dy / b) * (a / b);
      case Binary::maximum:
        return a == b ? 0.5F * dy : (a > b) == first ? dy : 0;
      case Binary::minimum:
        return a == b ? 0.5F * dy : (a < b) == first ? dy : 0;
      default:
        if (first) return b == 0 ? 0 : dy * b * powf(a, b - 1);
        return a == 0 && b >= 0 ? 0 : dy * powf(a, b) * logf(a);
    }
  }
};

// Residual adds are the one hot binary op, so they get a loop without the switch.
struct Plus {
  WG_HOST_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Affine {
  float scale, shift;
  WG_HOST_DEVICE float operator()(float x) const { return scale * x + shift; }
};

struct Clamp {
  float low, high;
  WG_HOST_DEVICE float operator()(float x) const {
    return BinaryValue{Binary::minimum}(BinaryValue{Binary::maximum}(x, low), high);
  }
};

struct ClampGradient {
  float low, high;
  WG_HOST_DEVICE float operator()(float dy, float x) const { return x >= low && x <= high ? dy : 0; }
};

struct Where {
  WG_HOST_DEVICE float operator()(float mask, float a, float b) const { return mask != 0 ? a : b; }
};

struct IsNonFinite {
  WG_HOST_DEVICE float operator()(float x) const {
    return (float_to_bits(x) << 1) >= 0xff000000U ? 1.0F : 0.0F;
  }
};

bool overwrites(const Sink& out, DType dtype) { return out.tensor.dtype() == dtype && !out.accumulate; }

/// Runs `op` without floats if it and the dtypes allow. Masks do not add, since their sum is no mask.
bool try_exact(const Sink& out, Binary op, const Tensor& a, const Tensor& b) {
  const bool integers = a.dtype() == DType::int32;
  if (!(integers || a.dtype() == DType::uint8) || b.dtype() != a.dtype() || !overwrites(out, a.dtype())) {
    return false;
  }
  if (op == Binary::add && integers) {
    exact_into("add", out.tensor, Exact::multiply_add, b, 1, a);
  } else if (op == Binary::subtract && integers) {
    exact_into("subtract", out.tensor, Exact::multiply_add, b, -1, a);
  } else if (op == Binary::multiply) {
    exact_into("multiply", out.tensor, Exact::multiply_add, a, b);
  } else if (op == Binary::maximum) {
    exact_into("maximum", out.tensor, Exact::maximum, a, b);
  } else if (op == Binary::minimum) {
    exact_into("minimum", out.tensor, Exact::minimum, a, b);
  } else {
    return false;
  }
  return true;
}

}  // namespace

Tensor unary(Unary op, const Tensor& x) { return map(UnaryValue{op}, x); }

void unary_backward(Unary op, const Sink& dx, const Tensor& dy, const Tensor& x) {
  map_into(dx, UnaryGradient{op}, dy, x);
}

void binary_into(const Sink& out, Binary op, const Tensor& a, const Tensor& b) {
  if (try_exact(out, op, a, b)) return;
  op == Binary::add ? map_into(out, Plus{}, a, b) : map_into(out, BinaryValue{op}, a, b);
}

Tensor binary(Binary op, const Tensor& a, const Tensor& b) {
  return op == Binary::add ? map(Plus{}, a, b) : map(BinaryValue{op}, a, b);
}

void binary_backward(Binary op, const Sink& da, const Sink& db, const Tensor& dy, const Tensor& a,
                     const Tensor& b) {
  if (da) map_into(da, BinaryGradient{op, true}, dy, a, b);
  if (db) map_into(db, BinaryGradient{op, false}, dy, a, b);
}

void affine_into(const Sink& out, const Tensor& x, float scale, float shift) {
  if (x.dtype() != DType::int32 || !overwrites(out, DType::int32))
    return map_into(out, Affine{scale, shift}, x);
  for (const float number : {scale, shift}) {
    // A larger one may have been rounded on its way into a float.
    WG_REQUIRE(
        number == truncf(number) && fabsf(number) < 0x1p24F,
        "elementwise op: arithmetic on int32 needs a whole number below 2^24, got {}; cast the tensor to "
        "fp32, or put the number in an int32 tensor",
        number);
  }
  exact_into("elementwise op", out.tensor, Exact::multiply_add, x, scale, shift);
}

Tensor clamp(const Tensor& x, float low, float high) { return map(Clamp{low, high}, x); }

void clamp_backward(const Sink& dx, const Tensor& dy, const Tensor& x, float low, float high) {
  map_into(dx, ClampGradient{low, high}, dy, x);
}

void where_into(const Sink& out, const Tensor& mask, const Tensor& a, const Tensor& b) {
  WG_REQUIRE(mask.defined() && mask.dtype() == DType::uint8, "where: the mask must be uint8, got {}",
             describe(mask));
  map_into(out, Where{}, cast(mask, DType::bf16), a, b);
}

int64_t count_non_finite(const Tensor& x) {
  const Tensor count = Tensor::empty({}, DType::fp32, x.device());
  map_into(count, IsNonFinite{}, x);
  return static_cast<int64_t>(count.item());
}

}  // namespace wg::kernels
