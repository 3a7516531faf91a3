#include <atomic>

#include <widegrad/autograd/modes.h>
#include <widegrad/kernels/random.h>

namespace wg {
namespace {

std::atomic<int> random_rank = 0;

RandomKey next_noise_key() {
  const RandomState& state = detail::modes().random;
  const RandomKey key = next_random_key().fork(state.step);
  return state.first_row == 0 ? key : key.fork(state.first_row);
}

}  // namespace

detail::Modes& detail::modes() {
  thread_local Modes current;
  return current;
}

void detail::set_random_rank(int rank) { random_rank = rank; }

RandomKey detail::next_mask_key() {
  const RandomKey key = next_random_key().fork("dropout");
  return modes().random.by_rank && random_rank > 0 ? key.fork(random_rank.load()) : key;
}

void manual_seed(uint64_t seed) {
  RandomState& state = detail::modes().random;
  state = {.seed = seed, .by_rank = state.by_rank};
}

RandomKey next_random_key() {
  RandomState& state = detail::modes().random;
  return RandomKey(state.seed).fork(state.draws++);
}

Tensor randn(const Shape& shape, DType dtype, Device device, float stddev) {
  Tensor out = Tensor::empty(shape, dtype, device);
  kernels::fill_normal(out, next_noise_key(), 0, stddev);
  return out;
}

Tensor rand(const Shape& shape, DType dtype, Device device) {
  Tensor out = Tensor::empty(shape, dtype, device);
  kernels::fill_uniform(out, next_noise_key());
  return out;
}

}  // namespace wg
