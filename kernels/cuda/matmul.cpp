// Keeps one cuBLASLt plan for each form of product, tunes and checks it at first use, and falls back without
// it.
#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <numeric>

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
    const bool has_epilogue = product.addend.defined() || product.epilogue != Epilogue::none ||
                              (product.bias.defined() && !product.is_fp8());
    if (usable_.empty() && !has_epilogue) {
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
    uint64_t seed = 3;
    for (Tensor* read : {&product.addend, &product.before_gelu}) {
      if (!read->defined() || product.epilogue == Epilogue::gelu) continue;
      *read = Tensor::empty_like(*read);
      fill_normal(*read, RandomKey(++seed), 0, 1);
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

bool has_plan(const Product& product) {
  const auto lock = lock_plans();
  return gemm_plan(product).prepare(product);
}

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

bool gemm_fp8(const Sink& out, const Fp8Matrix& a, const Fp8Matrix& b, const Tensor& bias,
              const Tensor& addend) {
  const Tensor& target = out.tensor;
  const auto plain = [](const Tensor& x) {
    return !x.defined() || (x.is_contiguous() && reinterpret_cast<uintptr_t>(x.bytes()) % 16 == 0);
  };
  if (target.size(1) % kFp8Multiple != 0 ||
      !std::ranges::all_of(std::array{target, a.codes, b.codes, addend}, plain))
    return false;
  // Beside an fp32 result cuBLASLt would take a bf16 bias.
  if (bias.defined() && (target.dtype() == DType::fp32 || bias.dtype() != target.dtype())) return false;
  const Shape shape = target.shape().inserted(0, 1);
  Product product = {{{target.view(shape), out.accumulate},
                      a.codes.unsqueeze(0),
                      b.codes.unsqueeze(0).t(),
                      plain(bias) ? bias : clone(bias)}};
  if (addend.defined()) product.addend = addend.view(shape);
  product.fp8_a = a;
  product.fp8_b = b;
  if (!has_plan(product)) return false;
  multiply(product);
  return true;
}

}  // namespace wg::kernels::cuda
