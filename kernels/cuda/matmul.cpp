// Keeps one cuBLASLt plan for each form of product, tunes and checks it at first use, and falls back without
// it.
#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <optional>

#include <widegrad/kernels/activation.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/cuda/cublaslt.h>
#include <widegrad/kernels/cuda/planning.h>
#include <widegrad/kernels/random.h>
#include <widegrad/kernels/tuning.h>

namespace wg::kernels::cuda {
namespace {

/// `product` with an output that may be overwritten, so that trial runs add nothing to the caller's sums.
Product rehearsal_of(Product product) {
  Tensor& out = product.out.tensor;
  if (product.out.accumulate) {
    out = Tensor::empty({out.extent()}, out.dtype(), out.device()).as_strided(out.shape(), out.strides());
  }
  return product;
}

class GemmPlan {
 public:
  explicit GemmPlan(const Product& product)
      : plan_(product), name_(to_string(GemmForm(product))), usable_(plan_.algorithms()) {
    std::iota(usable_.begin(), usable_.end(), 0);
    // Without an epilogue there is still a fast way to the result.
    if (usable_.empty() && (!product.bias.defined() || product.is_fp8())) {
      detail::note_fallback(fmt::format("cuBLASLt has no algorithm for {}; using a slow kernel", name_));
    }
  }

  /// Does the tuning and checking that are due and possible now. False if no algorithm is left.
  bool prepare(const Product& product) {
    const bool tune_due = autotune() && !tuned_, check_due = plan_checks() && !checked_;
    if (!usable_.empty() && (tune_due || check_due) && may_wait(product.a.device())) {
      if (tune_due) tune(rehearsal_of(product));
      if (check_due) check(with_telling_operands(rehearsal_of(product)));
    }
    return !usable_.empty();
  }

  void run(const Product& product) const { plan_.run(product, usable_.front()); }

  /// For a GELU epilogue: whether it beats a separate kernel.
  std::optional<bool> pays;

 private:
  void tune(const Product& product) {
    fill(product.out.tensor, 0);
    const int best = fastest(product.a.device(), name_, plan_.algorithms(),
                             [&](int algorithm) { plan_.run(product, algorithm); });
    std::stable_partition(usable_.begin(), usable_.end(), [&](int algorithm) { return algorithm == best; });
    tuned_ = true;
  }

  void check(Product product) {
    // A new model's bias is all zeros, which would prove nothing.
    if (product.bias.defined()) {
      product.bias = Tensor::empty_like(product.bias);
      if (product.is_fp8()) {
        fill_normal(product.bias, RandomKey(1), 0, 0.1F);
      } else {
        copy(product.bias, product.b.select(0, 0).select(0, 0));
      }
    }
    for (; !usable_.empty(); usable_.erase(usable_.begin())) {
      const std::string fault = fault_of(product);
      if (fault.empty()) break;
      detail::note_fallback(fmt::format("cuBLASLt's algorithm {} for {} failed its check: {}; using {}",
                                        usable_.front(), name_, fault,
                                        usable_.size() > 1 ? "the next" : "a slower way"));
    }
    checked_ = true;
  }

  std::string fault_of(const Product& product) const {
    const int times = product.out.accumulate ? 2 : 1;
    fill(product.out.tensor, product.out.accumulate ? 0 : std::numeric_limits<double>::quiet_NaN());
    try {
      for (int i = 0; i < times; ++i) run(product);
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      return error.what();
    }
    return product_mismatch(product, times);
  }

  LtPlan plan_;
  std::string name_;
  std::vector<int> usable_;  // Algorithms that have not failed, best first.
  bool tuned_ = false, checked_ = false;
};

GemmPlan& gemm_plan(const Product& product) {
  // Tuned plans are kept apart, so that results without tuning do not depend on what ran before.
  static auto& plans = *new std::map<std::pair<GemmForm, bool>, GemmPlan>;
  return plans.try_emplace({GemmForm(product), autotune()}, product).first->second;
}

bool has_misaligned_bias(const Gemm& args) {
  return args.bias.defined() && reinterpret_cast<uintptr_t>(args.bias.bytes()) % 16 != 0;
}

}  // namespace

void multiply(const Product& product) {
  const int64_t batch = product.a.size(0);
  if (batch > LtPlan::kMaxBatch) {
    for (int64_t begin = 0; begin < batch; begin += LtPlan::kMaxBatch) {
      const auto part = [&](const Tensor& x) {
        return x.slice(0, begin, std::min(begin + LtPlan::kMaxBatch, batch));
      };
      multiply({{{part(product.out.tensor), product.out.accumulate}, part(product.a), part(product.b)},
                product.alpha});
    }
    return;
  }
  if (has_misaligned_bias(product))
    return multiply({{product.out, product.a, product.b, clone(product.bias)}, product.alpha});

  const auto lock = lock_plans();
  GemmPlan& plan = gemm_plan(product);
  if (plan.prepare(product)) return plan.run(product);
  if (!product.bias.defined()) return multiply_plainly(product);
  copy(product.out, product.bias.expand(product.out.tensor.shape()));
  multiply({{{product.out.tensor, true}, product.a, product.b}, product.alpha});
}

void gemm(const Gemm& args) { multiply({args}); }

bool gemm_fp8(const Sink& out, const Fp8Matrix& a, const Fp8Matrix& b, const Tensor& bias) {
  const Tensor& target = out.tensor;
  const auto aligned = [](const Tensor& x) { return reinterpret_cast<uintptr_t>(x.bytes()) % 16 == 0; };
  if (!target.is_contiguous() || target.size(1) % kFp8Multiple != 0 || !aligned(target) ||
      !aligned(a.codes) || !aligned(b.codes)) {
    return false;
  }
  // Beside an fp32 result cuBLASLt would take a bf16 bias.
  if (bias.defined() && (target.dtype() == DType::fp32 || bias.dtype() != target.dtype())) return false;
  const Tensor addend = bias.defined() && !(bias.is_contiguous() && aligned(bias)) ? clone(bias) : bias;
  const Product product = {{{target.view(target.shape().inserted(0, 1)), out.accumulate},
                            a.codes.unsqueeze(0),
                            b.codes.unsqueeze(0).t(),
                            addend},
                           1,
                           {},
                           a,
                           b};
  const auto lock = lock_plans();
  GemmPlan& plan = gemm_plan(product);
  if (!plan.prepare(product)) return false;
  plan.run(product);
  return true;
}

void gemm_gelu(const Tensor& y, const Gemm& args) {
  const auto separately = [&] {
    gemm(args);
    activate(Activation::gelu, y.select(0, 0), args.out.tensor.select(0, 0));
  };
  // That is where the epilogue has been measured to win.
  const bool by_default = device_info(y.device()).compute_capability == 90 && y.dtype() != DType::fp32;
  if (has_misaligned_bias(args) || !(autotune() || by_default)) return separately();
  const Product fused = {{y, args.a, args.b, args.bias}, 1, args.out.tensor};
  const auto lock = lock_plans();
  GemmPlan& plan = gemm_plan(fused);
  if (!plan.prepare(fused)) return separately();
  if (autotune() && !plan.pays && may_wait(y.device())) {
    plan.pays = fastest(y.device(), "whether to fuse " + to_string(GemmForm(fused)), 2,
                        [&](int fuse) { fuse == 1 ? plan.run(fused) : separately(); }) == 1;
  }
  plan.pays.value_or(by_default) ? plan.run(fused) : separately();
}

}  // namespace wg::kernels::cuda
