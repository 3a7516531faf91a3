#include <widegrad/kernels/map.h>
#include <widegrad/kernels/matmul.h>
#include <widegrad/optim/make_rule.h>
#include <widegrad/optim/muon.h>

namespace wg::optim {
namespace {

/// The part that sees one element: it keeps the momentum, and gives an element of the matrix.
struct MuonMomentum {
  float rate;  // 1 - momentum
  bool nesterov;

  WG_HOST_DEVICE float operator()(const RuleStep& /*step*/, float /*weight*/, float grad, float& m) const {
    m += rate * (grad - m);
    return nesterov ? m + rate * (grad - m) : m;
  }
};

struct MuonSquare {
  WG_HOST_DEVICE float operator()(float x) const { return x * x; }
};
struct MuonNorm {
  WG_HOST_DEVICE float operator()(float squares) const { return fmaxf(sqrtf(squares), 1e-7F); }
};
struct MuonDivide {
  WG_HOST_DEVICE float operator()(float x, float norm) const { return x / norm; }
};
struct MuonMix {
  float a, b;
  WG_HOST_DEVICE float operator()(float x, float y) const { return a * x + b * y; }
};

/// The part that sees whole matrices, x [count, rows, columns] in bf16. Each line rounds once.
void orthogonalise(const Tensor& x) {
  constexpr int kIterations = 5;
  constexpr float kA = 3.4445F, kB = -4.7750F, kC = 2.0315F;
  const Device device = x.device();
  const int64_t count = x.size(0);
  const Tensor squares = Tensor::empty({count, 1, 1}, DType::fp32, device);
  const Tensor norm = Tensor::empty(squares.shape(), x.dtype(), device);
  kernels::map_into(squares, MuonSquare{}, x);
  kernels::map_into(norm, MuonNorm{}, squares);
  kernels::map_into(x, MuonDivide{}, x, norm);

  // The Gram matrix is taken on the shorter side.
  const bool tall = x.size(1) > x.size(2);
  const int64_t side = x.size(tall ? 2 : 1);
  const Tensor gram = Tensor::empty({count, side, side}, x.dtype(), device);
  const Tensor gram_squared = Tensor::empty(gram.shape(), DType::fp32, device);
  const Tensor product = Tensor::empty(x.shape(), DType::fp32, device);
  for (int i = 1; i <= kIterations; ++i) {
    kernels::matmul_into(gram, tall ? x.t() : x, tall ? x : x.t());
    kernels::matmul_into(gram_squared, gram, gram);
    kernels::map_into(gram, MuonMix{kB, kC}, gram, gram_squared);
    kernels::matmul_into(product, tall ? x : gram, tall ? gram : x);
    // The last also scales the result to the size of AdamW's usual update.
    const float scale = i < kIterations ? 1 : 0.2F * std::sqrt(static_cast<float>(x.size(tall ? 1 : 2)));
    kernels::map_into(x, MuonMix{scale * kA, scale}, x, product);
  }
}

}  // namespace

Rule muon(const MuonOptions& options) {
  WG_REQUIRE(options.momentum >= 0 && options.momentum < 1,
             "muon: the momentum is {}; it must be at least 0 and below 1", options.momentum);
  const MuonMomentum momentum = {static_cast<float>(1 - options.momentum), options.nesterov};
  return stack_rule(make_rule("muon", momentum, "momentum"), DType::bf16, orthogonalise);
}

}  // namespace wg::optim
