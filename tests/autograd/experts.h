// A mixture-of-experts layer with top-2 routing and a Switch balancing loss, from public ops alone.
#pragma once

#include <widegrad/autograd/ops.h>

namespace wg::testing {

struct Experts {
  Variable router;  ///< [width, experts]
  Variable up;      ///< [experts, width, hidden]
  Variable down;    ///< [experts, hidden, width]

  struct Output {
    Variable y, balance;
  };

  /// Every expert sees every token of x [tokens, width].
  Output dense(const Variable& x) const {
    const Routing route = routing(x);
    const Variable weights = sum(reshape(where(route.assigned, route.gate, 0), {2, x.size(0), -1}), 0);
    const Variable answers = matmul(silu(matmul(x, up)), down);
    return {sum(answers * cast(reshape(transpose(weights), {-1, x.size(0), 1}), x.dtype()), 0),
            route.balance};
  }

  /// Each expert has `capacity` slots, and drops the choices that come after those are full.
  Output dispatched(const Variable& x, int64_t capacity) const {
    const int64_t experts = up.size(0), width = x.size(1);
    const Routing route = routing(x);
    const Variable place = gather(cumsum(route.assigned, 0), 1, route.expert) - 1;
    const Variable kept = lt(place, capacity);
    // A dropped choice adds zeros to slot 0, and gives that slot's answer no weight.
    const Variable slot = reshape(where(kept, route.expert * capacity + place, 0), {-1});
    const Variable inbox = index_add(Tensor::zeros({experts * capacity, width}, x.dtype(), x.device()), 0,
                                     slot, where(kept, concat({x, x}, 0), 0));
    const Variable outbox = matmul(silu(matmul(reshape(inbox, {experts, capacity, width}), up)), down);
    const Variable answers = index_select(reshape(outbox, {-1, width}), 0, slot);
    return {sum(reshape(answers * cast(where(kept, route.gate, 0), x.dtype()), {2, -1, width}), 0),
            route.balance};
  }

 private:
  /// One row for each choice: every token's first, and then every token's second.
  struct Routing {
    Variable expert, gate;  ///< [2 * tokens, 1]
    Variable assigned;      ///< [2 * tokens, experts], a mask
    Variable balance;
  };

  Routing routing(const Variable& x) const {
    const int64_t experts = up.size(0);
    const Variable probabilities = softmax(cast(matmul(x, router), DType::fp32));
    const auto [top, chosen] = topk(probabilities, 2);
    const Variable expert = reshape(transpose(chosen), {-1, 1});
    const Variable assigned = eq(expert, arange(experts, DType::int32, x.device()));
    return {expert, reshape(transpose(top / sum(top, 1, true)), {-1, 1}), assigned,
            sum(mean(cast(assigned, DType::fp32), 0) * mean(probabilities, 0)) * experts};
  }
};

}  // namespace wg::testing
