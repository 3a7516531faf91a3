#include <widegrad/kernels/activation.h>
#include <widegrad/kernels/cpu/rows.h>

namespace wg::kernels::cpu {

void activate(Activation kind, const Tensor& y, const Tensor& x) {
  const int64_t in_width = x.size(1), width = y.size(1);
  const auto function = kind == Activation::gelu    ? simd().gelu
                        : kind == Activation::geglu ? simd().geglu
                                                    : simd().swiglu;
  const Reader in(x);
  const Writer out(y);
  parallel_for(x.size(0), grain_for(in_width), [&](int64_t begin, int64_t end) {
    const Scratch values(in_width);
    for (int64_t row = begin; row < end; ++row) {
      function(values, in.view(row * in_width, in_width, values), width);
      out.store(row * width, width, values);
    }
  });
}

void activate_backward(Activation kind, const Sink& dx, const Sink& dbias, const Tensor& dy,
                       const Tensor& x) {
  const int64_t in_width = x.size(1), width = dy.size(1), bias_width = dbias ? in_width : 0;
  const auto function = kind == Activation::gelu    ? simd().gelu_backward
                        : kind == Activation::geglu ? simd().geglu_backward
                                                    : simd().swiglu_backward;
  const Reader in(x), grad(dy);
  const Writer out(dx);
  const auto sums =
      sum_over_rows(x.size(0), in_width, bias_width, [&](int64_t begin, int64_t end, float* bias) {
        const Scratch values(in_width), scratch(width);
        for (int64_t row = begin; row < end; ++row) {
          function(values, grad.view(row * width, width, scratch), in.view(row * in_width, in_width, values),
                   width);
          simd().add_scaled(bias, values, 1, bias_width);
          out.store(row * in_width, in_width, values);
        }
      });
  if (dbias) Writer(dbias).store(0, in_width, sums.data());
}

}  // namespace wg::kernels::cpu
