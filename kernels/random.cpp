#include <cmath>
#include <numbers>

#include <widegrad/kernels/cpu/tiles.h>
#include <widegrad/kernels/dispatch.h>
#include <widegrad/kernels/random.h>

namespace wg::kernels {
namespace {

/// Fills `out` with draw(bits), which turns each block of random bits into four values.
template <class Draw>
void fill_from_bits(std::string_view op, const Tensor& out, RandomKey key, int64_t first, Draw draw) {
  constexpr int64_t kRun = 1024;
  const Device device = check_floats(op, {out});
  if (shapes_only()) return;
  const bool direct = device.is_cpu() && out.is_contiguous();
  const Tensor host = direct ? out : Tensor::empty(out.shape(), out.dtype());
  const cpu::Writer writer(host);
  const int64_t count = host.numel();
  cpu::parallel_for((count + kRun - 1) / kRun, 16, [&](int64_t first_run, int64_t end_run) {
    float values[kRun + 4];
    const int64_t skipped = first % 4;
    for (int64_t offset = first_run * kRun; offset < end_run * kRun; offset += kRun) {
      const int64_t n = std::min(kRun, count - offset);
      for (int64_t i = 0; i < skipped + n; i += 4) draw(key.bits((first + offset + i) / 4), values + i);
      writer.store(offset, n, values + skipped);
    }
  });
  if (!direct) copy_into(out, host.to(device));
}

}  // namespace

void fill_normal(const Tensor& out, RandomKey key, float mean, float stddev) {
  fill_normal_from(0, out, key, mean, stddev);
}

void fill_normal_from(int64_t first, const Tensor& out, RandomKey key, float mean, float stddev) {
  fill_from_bits("fill_normal", out, key, first, [=](const RandomBits& bits, float* values) {
    // Box and Muller's transform. 1 - u is never 0.
    for (int i = 0; i < 4; i += 2) {
      const float radius = stddev * std::sqrt(-2 * std::log(1 - unit_float(bits.word[i])));
      const float angle = 2 * std::numbers::pi_v<float> * unit_float(bits.word[i + 1]);
      values[i] = mean + radius * std::cos(angle);
      values[i + 1] = mean + radius * std::sin(angle);
    }
  });
}

void fill_uniform(const Tensor& out, RandomKey key, float low, float high) {
  fill_from_bits("fill_uniform", out, key, 0, [=](const RandomBits& bits, float* values) {
    for (int i = 0; i < 4; ++i) values[i] = low + (high - low) * unit_float(bits.word[i]);
  });
}

void dropout_into(const Sink& out, const Tensor& x, const DropoutMask& mask) {
  const Device device = check_floats("dropout", {x, out.tensor});
  check_shape("dropout", "the destination", out.tensor, x.shape());
  WG_REQUIRE(mask.probability >= 0 && mask.probability < 1,
             "dropout: the probability must be in [0, 1), got {}", mask.probability);
  WG_REQUIRE(mask.first_element >= 0, "dropout: the first element cannot be negative, got {}",
             mask.first_element);
  const Tensor& offset = mask.step_offset;
  WG_REQUIRE(!offset.defined() ||
                 (offset.dtype() == DType::int64 && offset.numel() == 1 && offset.device() == device),
             "dropout: the step offset must be one int64 on {}, got {}", device, describe(offset));
  if (x.numel() == 0) return;
  const StagedSink staged(out);
  WG_ON_DEVICE(device, dropout, staged.sink(), contiguous(x), mask);
  staged.commit();
}

}  // namespace wg::kernels
