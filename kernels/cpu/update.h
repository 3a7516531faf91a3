// The CPU's update kernel. Only the loop over a rule is a template: dtypes, masters and threads are handled
// once, in update_tiles().
#pragma once

#include <functional>
#include <utility>

#include <widegrad/kernels/update.h>

namespace wg::kernels::cpu {

/// A run of elements in fp32, short enough to stay in the cache. No two arrays overlap.
struct UpdateTile {
  RuleStep step;
  int64_t count;
  float grad_factor;
  const float* weights;
  const float* grads;
  float* changes;  ///< The result.
  float* moments[kMaxMoments];
  /// Only for moments in 8 bits. With others, the loop waits for memory.
  bool with_avx512;
};

/// Has `rule` fill in the changes of every tile, in parallel, and applies them. Does nothing in a skipped
/// step.
void update_tiles(const Update& update, const std::function<void(const UpdateTile&)>& rule);

/// Asks for the 32 floats that lie a page after `x`, since a processor's own prefetching stops at a page's
/// end.
inline void prefetch_ahead(const float* x) {
  for (const int bytes : {4096, 4096 + 64})
    __builtin_prefetch(reinterpret_cast<const char*>(x) + bytes, 0, 2);
}

/// The arrays are restricted parameters so that the loop vectorises.
template <class Rule, class... Floats>
void apply_rule(Rule rule, const UpdateTile tile, float* __restrict changes, Floats* __restrict... moments) {
  prepare_rule(rule, tile.step);
  // The rule works on copies. The arrays lie whole pages apart, and a load that follows a store to the same
  // place in another page stalls.
  const auto apply_at = [&](int64_t i, Floats... copies) {
    changes[i] = rule(tile.step, tile.weights[i], tile.grads[i] * tile.grad_factor, copies...);
    ((moments[i] = copies), ...);
  };
  constexpr int64_t kBlock = 32;
  int64_t first = 0;
  for (; first + kBlock <= tile.count; first += kBlock) {
    for (const float* x : std::initializer_list<const float*>{tile.weights, tile.grads, moments...})
      prefetch_ahead(x + first);
    for (int64_t i = 0; i < kBlock; ++i) apply_at(first + i, moments[first + i]...);
  }
  for (int64_t i = first; i < tile.count; ++i) apply_at(i, moments[i]...);
}

#ifdef __x86_64__
template <class Rule, class... Floats>
__attribute__((target("avx512f"), flatten, noinline)) void apply_rule_with_avx512(
    Rule rule, const UpdateTile tile, float* __restrict changes, Floats* __restrict... moments) {
  apply_rule(rule, tile, changes, moments...);
}
#endif

template <class Rule, size_t... I>
void update(const Update& operands, const Rule& rule, std::index_sequence<I...> /*moments*/) {
  update_tiles(operands, [&](const UpdateTile& tile) {
#ifdef __x86_64__
    if (tile.with_avx512) return apply_rule_with_avx512(rule, tile, tile.changes, tile.moments[I]...);
#endif
    apply_rule(rule, tile, tile.changes, tile.moments[I]...);
  });
}

}  // namespace wg::kernels::cpu
