#include <cmath>

#include <widegrad/kernels/cpu/rows.h>
#include <widegrad/kernels/norm.h>
#include <widegrad/kernels/reduce.h>

namespace wg::kernels::cpu {
namespace {

/// Either may be empty.
float norm_bound(const std::vector<float>& gain, const std::vector<float>& bias, int64_t width) {
  const float longest = std::sqrt(static_cast<float>(width));
  float bound = 0;
  for (int64_t i = 0; i < width; ++i)
    bound = std::fmax(
        bound, longest * (gain.empty() ? 1 : std::abs(gain[i])) + (bias.empty() ? 0 : std::abs(bias[i])));
  return bound;
}

}  // namespace

void norm(const NormForward& args, const NormResult& out) {
  const int64_t width = args.x.size(1);
  const std::vector<float> gain = widened(args.gain), bias = widened(args.bias);
  const Reader x(args.x), branch(args.branch), input(branch ? out.input : args.x);
  const Writer y(out.y), sum(branch ? out.input : Tensor());
  auto* const stats = out.stats.mutable_data<float>();
  auto* const codes = y ? nullptr : out.codes.codes.mutable_data<uint8_t>();
  const Fp8Scaling scaling(Fp8::e4m3, y ? 1 : norm_bound(gain, bias, width));
  if (!y) *out.codes.scale.mutable_data<float>() = scaling.scale;
  parallel_for(args.x.size(0), grain_for(width), [&](int64_t begin, int64_t end) {
    const Simd& v = simd();
    const Scratch values(width), scratch(width);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t at = row * width;
      if (branch) {
        x.load(at, width, values);
        v.add_scaled(values, branch.view(at, width, scratch), 1, width);
        sum.store(at, width, values);
      }
      const auto [mean, rstd] =
          normalize_row(args.kind, args.epsilon, values, input.view(at, width, values), width);
      stats[2 * row] = mean;
      stats[2 * row + 1] = rstd;
      v.multiply(values, values, gain.data(), std::ssize(gain));
      v.add_scaled(values, bias.data(), 1, std::ssize(bias));
      if (y) {
        y.store(at, width, values);
      } else {
        std::transform(&values[0], values + width, codes + at,
                       [&](float value) { return fp8_encode(Fp8::e4m3, value * scaling.factor); });
      }
    }
  });
}

void norm_backward(const NormBackward& args) {
  const int64_t width = args.input.size(1);
  const std::vector<float> gain = args.gain.defined() ? widened(args.gain) : std::vector<float>(width, 1);
  const Reader dy(args.dy), input(args.input);
  const Writer dx(args.dx);
  const auto* stats = args.stats.data<float>();
  const auto sums =
      sum_over_rows(args.input.size(0), width, 2 * width, [&](int64_t begin, int64_t end, float* sum) {
        const Simd& v = simd();
        const Scratch normalized(width), values(width);
        for (int64_t row = begin; row < end; ++row) {
          const int64_t at = row * width;
          const float mean = stats[2 * row], rstd = stats[2 * row + 1];
          v.shift_scale(normalized, input.view(at, width, normalized), mean, rstd, width);
          const float* grad = dy.view(at, width, values);
          if (args.dgain) v.add_product(sum, grad, normalized, width);
          if (args.dbias) v.add_scaled(sum + width, grad, 1, width);
          if (!dx) continue;
          v.multiply(values, grad, gain.data(), width);
          normalize_row_backward(args.kind, rstd, values, normalized, width);
          dx.store(at, width, values);
        }
      });
  if (args.dgain) Writer(args.dgain).store(0, width, sums.data());
  if (args.dbias) Writer(args.dbias).store(0, width, sums.data() + width);
  if (args.dx_sums) sum_into(args.dx_sums, args.dx.tensor);
}

}  // namespace wg::kernels::cpu
