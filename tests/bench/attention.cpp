// Times CPU attention, forward and backward, under each mask beside the full causal one. The masks take
// turns, so that a machine whose speed drifts treats them alike.
#include <algorithm>
#include <ctime>
#include <vector>

#include <fmt/format.h>

#include <widegrad/kernels/attention.h>
#include <widegrad/kernels/random.h>

namespace {

using namespace wg;

constexpr int64_t kLength = 4096, kHeads = 4, kHeadDim = 64, kReach = 256;
constexpr int kRepeats = 9;

/// The processor's time, summed over the threads.
double seconds(const Tensor& qkv, const kernels::AttentionMask& mask) {
  const Tensor dqkv = Tensor::empty_like(qkv);
  const kernels::AttentionInputs in = {qkv.select(2, 0), qkv.select(2, 1), qkv.select(2, 2), 0.125F, mask};
  const std::clock_t start = std::clock();
  kernels::attention_backward({dqkv.select(2, 0), dqkv.select(2, 1), dqkv.select(2, 2)}, in.q, in,
                              kernels::attention(in));
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

void compare(const char* name, const Tensor& qkv, const kernels::AttentionMask& mask) {
  std::vector<double> full, masked, ratios;
  for (int i = 0; i < kRepeats; ++i) {
    full.push_back(seconds(qkv, {}));
    masked.push_back(seconds(qkv, mask));
    ratios.push_back(full.back() / masked.back());
  }
  for (std::vector<double>* values : {&full, &masked, &ratios}) std::ranges::sort(*values);
  fmt::print("{}, {} of {}: {:.1f} ms against {:.1f} ms, {:.2f} times as fast ({:.2f} to {:.2f})\n",
             qkv.dtype(), name, kReach, 1e3 * masked[kRepeats / 2], 1e3 * full[kRepeats / 2],
             ratios[kRepeats / 2], ratios.front(), ratios.back());
}

}  // namespace

int main() {
  fmt::print("{} tokens and {} heads of {}; the medians of {} pairs\n", kLength, kHeads, kHeadDim, kRepeats);
  std::vector<int32_t> ids(kLength);
  for (int64_t i = 0; i < kLength; ++i) ids[i] = static_cast<int32_t>(i / kReach);
  const kernels::Documents documents(Tensor::from_vector(ids, {1, kLength}));
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Tensor qkv = Tensor::empty({1, kLength, 3, kHeads, kHeadDim}, dtype);
    kernels::fill_normal(qkv, RandomKey(1), 0, 1);
    compare("a window", qkv, {.window = kReach});
    compare("documents", qkv, {.documents = documents});
  }
}
