#include <cfloat>
#include <cmath>

#include <widegrad/kernels/cpu/rows.h>
#include <widegrad/kernels/softmax.h>

namespace wg::kernels::cpu {
namespace {

struct Exponentials {
  float max;
  double sum;
};

/// Writes exp(x - max). The maximum is at least -FLT_MAX, so that a row of -infinity sums to 0 rather than
/// NaN.
Exponentials exponentiate(float* y, const float* x, int64_t n) {
  const float most = std::max(simd().max(x, n), -FLT_MAX);
  return {most, simd().exp(y, x, most, n)};
}

/// The same for logsumexp, where +infinity makes the sum infinite unless the row holds a NaN. y is not x.
Exponentials exponentiate_unbounded(float* y, const float* x, int64_t n) {
  Exponentials row = exponentiate(y, x, n);
  if (row.max == INFINITY && std::none_of(x, x + n, [](float value) { return std::isnan(value); }))
    row.sum = HUGE_VAL;
  return row;
}

/// Writes each row of `y` from body(row, that row of x, values), which fills `values`. They have room for a
/// row of x.
template <class Body>
void map_rows(const Sink& y, const Tensor& x, Body body) {
  const int64_t n = x.size(1), width = y.tensor.size(1);
  const Reader in(x);
  const Writer out(y);
  parallel_for(x.size(0), grain_for(n), [&](int64_t begin, int64_t end) {
    const Scratch scratch(n), values(n);
    for (int64_t row = begin; row < end; ++row) {
      body(row, in.view(row * n, n, scratch), values);
      out.store(row * width, width, values);
    }
  });
}

}  // namespace

void softmax(const Tensor& y, const Tensor& x) {
  const int64_t n = x.size(1);
  const Reader in(x);
  const Writer out(y);
  parallel_for(x.size(0), grain_for(n), [&](int64_t begin, int64_t end) {
    const Simd& v = simd();
    const Scratch values(n);
    for (int64_t row = begin; row < end; ++row) {
      const float* logits = in.view(row * n, n, values);
      const double total = v.exp(values, logits, v.max(logits, n), n);
      v.shift_scale(values, values, 0, static_cast<float>(1 / total), n);
      out.store(row * n, n, values);
    }
  });
}

void softmax_backward(const Sink& dx, const Tensor& dy, const Tensor& y) {
  const int64_t n = y.size(1);
  const Reader upstream(dy), probabilities(y);
  const Writer out(dx);
  parallel_for(y.size(0), grain_for(n), [&](int64_t begin, int64_t end) {
    const Simd& v = simd();
    const Scratch values(n), scratch(n);
    for (int64_t row = begin; row < end; ++row) {
      const float *grad = upstream.view(row * n, n, values), *p = probabilities.view(row * n, n, scratch);
      v.shift_scale(values, grad, v.dot(grad, p, n), 1, n);
      v.multiply(values, values, p, n);
      out.store(row * n, n, values);
    }
  });
}

void log_softmax(const Tensor& y, const Tensor& x) {
  const int64_t n = x.size(1);
  map_rows(y, x, [&](int64_t /*row*/, const float* logits, float* values) {
    const auto [most, total] = exponentiate(values, logits, n);
    // In two steps, so that a large maximum does not round the logarithm away.
    simd().shift_scale(values, logits, most, 1, n);
    simd().shift_scale(values, values, static_cast<float>(std::log(total)), 1, n);
  });
}

void log_softmax_backward(const Sink& dx, const Tensor& dy, const Tensor& x) {
  const int64_t n = x.size(1);
  const Reader upstream(dy), in(x);
  const Writer out(dx);
  parallel_for(x.size(0), grain_for(n), [&](int64_t begin, int64_t end) {
    const Simd& v = simd();
    const Scratch values(n), scratch(n);
    for (int64_t row = begin; row < end; ++row) {
      const double total = exponentiate(scratch, in.view(row * n, n, scratch), n).sum;
      upstream.load(row * n, n, values);
      v.add_scaled(values, scratch, static_cast<float>(-v.sum(values, n) / total), n);
      out.store(row * n, n, values);
    }
  });
}

void logsumexp(const Tensor& y, const Tensor& x) {
  map_rows(y, x, [n = x.size(1)](int64_t /*row*/, const float* logits, float* values) {
    const auto [most, total] = exponentiate_unbounded(values, logits, n);
    values[0] = static_cast<float>(most + std::log(total));
  });
}

void logsumexp_backward(const Sink& dx, const Tensor& dy, const Tensor& x) {
  const std::vector<float> upstream = widened(dy);
  map_rows(dx, x, [&, n = x.size(1)](int64_t row, const float* logits, float* values) {
    const double total = exponentiate_unbounded(values, logits, n).sum;
    simd().shift_scale(values, values, 0, static_cast<float>(upstream[row] / total), n);
  });
}

void cross_entropy(const CrossEntropy& args) {
  const int64_t classes = args.logits.size(1);
  const auto* targets = args.targets.data<int32_t>();
  float* const losses = args.losses.defined() ? args.losses.mutable_data<float>() : nullptr;
  const Reader in(args.logits);
  const Writer out(args.dlogits);
  const float* const scales = out ? args.scale.data<float>() : nullptr;
  const int64_t scale_stride = out && args.scale.numel() > 1 ? 1 : 0;
  const float cap = args.options.soft_cap, z_loss = args.options.z_loss;
  parallel_for(args.logits.size(0), grain_for(classes), [&](int64_t begin, int64_t end) {
    const Simd& v = simd();
    const Scratch values(classes), tanhs(cap > 0 ? classes : 0);
    for (int64_t row = begin; row < end; ++row) {
      const int32_t target = targets[row];
      double loss = 0;
      if (target < 0) {
        std::fill_n(&values[0], classes, 0.0F);
      } else {
        const float* logits = in.view(row * args.logits.stride(0), classes, values);
        if (cap > 0) {
          v.tanh(tanhs, logits, 1 / cap, classes);
          v.shift_scale(values, tanhs, 0, cap, classes);
          logits = values;
        }
        const float chosen = logits[target], most = v.max(logits, classes);
        const double total = v.exp(values, logits, most, classes);
        loss = std::log(total) + (double{most} - chosen);
        double slope = 1;  // of the loss in logsumexp
        if (z_loss > 0) {
          const double log_sum = most + std::log(total);
          loss += z_loss * log_sum * log_sum;
          slope += 2 * z_loss * log_sum;
        }
        if (out) {
          const double scale = scales[row * scale_stride], at_target = slope * values[target] / total - 1;
          v.shift_scale(values, values, 0, static_cast<float>(slope * scale / total), classes);
          values[target] = static_cast<float>(scale * at_target);
        }
        if (out && cap > 0) {
          v.multiply(tanhs, tanhs, tanhs, classes);
          v.shift_scale(tanhs, tanhs, 1, -1, classes);
          v.multiply(values, values, tanhs, classes);
        }
      }
      if (losses != nullptr) losses[row] = static_cast<float>(loss);
      if (out) out.store(row * args.dlogits.tensor.stride(0), classes, values);
    }
  });
}

}  // namespace wg::kernels::cpu
