// The delta rule's arithmetic, once for both backends. Internal.
//
// A team, which is a CPU thread or a CUDA block, takes one head of one sequence through its chunks. Within a
// chunk, let decay[i][j] be the product of exp(g) over the tokens after j up to i, entry[i] that over the
// tokens up to i, and exit[j] that over the tokens after j. With the tokens as rows,
//
//   (I + beta * (K K' * decay, below the diagonal)) U = beta * (V - entry * K S)
//   out    = entry * Q S + (Q K' * decay) U
//   next S = entry[last] * S + K' (exit * U)
//
// A document's first token has 0 in place of exp(g), and nothing else knows of documents.
#pragma once

#include <cmath>

#include <widegrad/kernels/delta_rule.h>

#ifdef __CUDACC__
#define WG_TEAMWORK __device__ __forceinline__
#else
#define WG_TEAMWORK inline
#endif

namespace wg::kernels::detail {

/// A dense fp32 matrix. Only a product and a solve take one that is `turned`, which stands for its transpose.
struct Tile {
  float* data;
  int rows, columns;
  bool turned = false;

  WG_TEAMWORK float& operator()(int i, int j) const { return data[i * columns + j]; }
  WG_TEAMWORK Tile t() const { return {data, rows, columns, !turned}; }
};

/// Where a team keeps its work.
struct DeltaScratch {
  enum Vector { kGate, kBeta, kEntry, kExit, kDotsA, kDotsB, kDotsC, kDotsD, kVectors };
  enum Matrix {
    kQ,
    kK,
    kR,
    kU,
    kDecay,
    kGram,
    kSystem,
    kScores,
    kOut,
    kW,
    kDq,
    kDk,
    kDscores,
    kDsystem,
    kMatrices
  };

  int key_dim, value_dim;
  float* data = nullptr;

  WG_HOST_DEVICE int side() const {
    const int wider = key_dim > value_dim ? key_dim : value_dim;
    return wider > kDeltaChunk ? (wider + 15) / 16 * 16 : kDeltaChunk;
  }
  WG_HOST_DEVICE int floats() const { return (kVectors + kMatrices * kDeltaChunk + key_dim) * side(); }
  WG_HOST_DEVICE float* operator[](Vector which) const { return data + which * side(); }
  WG_HOST_DEVICE float* operator[](Matrix which) const {
    return data + (kVectors + which * kDeltaChunk) * side();
  }
};

/// A DeltaPass in a backend's terms.
template <class Reader, class Writer>
struct DeltaOperands {
  /// `address` gives a tensor's memory, or null for an undefined one, and is told whether it is written.
  template <class F>
  DeltaOperands(const DeltaPass& pass, F address)
      : q(pass.in.q),
        k(pass.in.k),
        v(pass.in.v),
        g(pass.in.g),
        beta(pass.in.beta),
        dout(pass.dout),
        out(pass.out),
        dq(pass.grad.dq),
        dk(pass.grad.dk),
        dv(pass.grad.dv),
        dg(pass.grad.dg),
        dbeta(pass.grad.dbeta),
        positions(static_cast<const int32_t*>(address(pass.in.documents.positions(), false))),
        state(static_cast<float*>(address(pass.state, true))),
        states(static_cast<float*>(address(pass.states, !pass.dout.defined()))),
        scratch{int(pass.in.k.size(3)), int(pass.in.v.size(3)),
                static_cast<float*>(address(pass.scratch, true))},
        tasks(pass.in.v.size(0) * pass.in.v.size(2)),
        teams(pass.scratch.size(0)),
        length(pass.in.v.size(1)),
        heads(pass.in.v.size(2)),
        key_heads(pass.in.k.size(2)) {}

  Reader q, k, v, g, beta, dout;
  Writer out, dq, dk, dv, dg, dbeta;
  const int32_t* positions;
  float *state, *states;
  DeltaScratch scratch;
  int64_t tasks, teams, length, heads, key_heads;
};

/// One head of one sequence. Each of the team's functions is complete, for all its members, when it returns:
///
///   each(rows, columns, f)      f(i, j) for all of them, in any order
///   multiply(c, a, b, add)      c (+)= a @ b
///   dots(out, a, b)             out[i] = row i of a . row i of b
///   solve(x, a)                 x = inverse(I + a) @ x, for an `a` that is zero from its diagonal on
///   load(x, reader, at, pitch)  and store(), for rows that are `pitch` apart in a tensor
template <class Team>
class DeltaHead {
 public:
  using Operands = DeltaOperands<typename Team::In, typename Team::Out>;

  WG_TEAMWORK DeltaHead(const Operands& operands, int64_t team, int64_t task)
      : on_(operands), scratch_(operands.scratch), task_(task) {
    scratch_.data += team * scratch_.floats();
  }

  WG_TEAMWORK void forward() {
    const Tile s = on_.state != nullptr ? state_at(on_.state, task_) : cleared_state();
    for (int64_t chunk = 0; chunk < chunks(); ++chunk) {
      if (on_.states != nullptr) {
        const Tile kept = state_at(on_.states, task_ * chunks() + chunk);
        Team::each(s.rows, s.columns, [=](int i, int j) { kept(i, j) = s(i, j); });
      }
      load(chunk);
      n_ == 1 ? forward_token(s) : forward_chunk(s);
      store(on_.out, values(kOut));
    }
  }

  WG_TEAMWORK void backward() {
    const Tile ds = cleared_state();
    for (int64_t chunk = chunks() - 1; chunk >= 0; --chunk) {
      load(chunk);
      backward_chunk(state_at(on_.states, task_ * chunks() + chunk), ds);
    }
  }

 private:
  using enum DeltaScratch::Vector;
  using enum DeltaScratch::Matrix;

  WG_TEAMWORK int64_t chunks() const { return (on_.length + kDeltaChunk - 1) / kDeltaChunk; }
  WG_TEAMWORK Tile keys(DeltaScratch::Matrix which) const { return {scratch_[which], n_, scratch_.key_dim}; }
  WG_TEAMWORK Tile values(DeltaScratch::Matrix which) const {
    return {scratch_[which], n_, scratch_.value_dim};
  }
  WG_TEAMWORK Tile square(DeltaScratch::Matrix which) const { return {scratch_[which], n_, n_}; }
  WG_TEAMWORK Tile column(DeltaScratch::Vector which) const { return {scratch_[which], n_, 1}; }

  WG_TEAMWORK Tile state_at(float* all, int64_t number) const {
    return {all + number * scratch_.key_dim * scratch_.value_dim, scratch_.key_dim, scratch_.value_dim};
  }
  WG_TEAMWORK Tile cleared_state() const {
    const Tile s = state_at(scratch_[kMatrices], 0);
    Team::each(s.rows, s.columns, [=](int i, int j) { s(i, j) = 0; });
    return s;
  }

  /// The chunk's rows of a tensor [batch, T, heads, x.columns].
  WG_TEAMWORK void load(const Tile& x, const typename Team::In& from, int64_t heads) const {
    const int64_t head = task_ % on_.heads / (on_.heads / heads);
    Team::load(x, from, (first_ * heads + head) * x.columns, heads * x.columns);
  }
  WG_TEAMWORK void store(const typename Team::Out& to, const Tile& x) const {
    Team::store(x, to, (first_ * on_.heads + task_ % on_.heads) * x.columns, on_.heads * x.columns);
  }

  /// Far below fp32's precision a decay is 0, which keeps slow subnormal numbers out of the products.
  static WG_TEAMWORK float flushed(float decay) { return decay < 1e-18F ? 0 : decay; }

  static WG_TEAMWORK void scale_rows(const Tile& x, const float* factors, float sign = 1) {
    Team::each(x.rows, x.columns, [=](int i, int j) { x(i, j) *= sign * factors[i]; });
  }
  static WG_TEAMWORK void scale(const Tile& x, float factor) {
    Team::each(x.rows, x.columns, [=](int i, int j) { x(i, j) *= factor; });
  }

  WG_TEAMWORK void load(int64_t chunk) {
    const int64_t left = on_.length - chunk * kDeltaChunk;
    first_ = task_ / on_.heads * on_.length + chunk * kDeltaChunk;
    n_ = left < kDeltaChunk ? static_cast<int>(left) : kDeltaChunk;
    load(keys(kQ), on_.q, on_.key_heads);
    load(keys(kK), on_.k, on_.key_heads);
    load(values(kR), on_.v, on_.heads);
    load(column(kBeta), on_.beta, on_.heads);
    load(column(kGate), on_.g, on_.heads);
    float* const gate = scratch_[kGate];
    const int32_t* const positions = on_.positions != nullptr ? on_.positions + first_ : nullptr;
    Team::each(1, n_, [=](int /*row*/, int i) {
      gate[i] = positions != nullptr && positions[i] == 0 ? 0 : flushed(expf(gate[i]));
    });
  }

  /// The rule as it is defined.
  WG_TEAMWORK void forward_token(const Tile& s) const {
    const Tile k = keys(kK), v = values(kR), u = values(kU);
    const float beta = scratch_[kBeta][0];
    scale(s, scratch_[kGate][0]);
    Team::multiply(u, k, s, false);
    Team::each(s.rows, s.columns, [=](int i, int j) { s(i, j) += beta * k(0, i) * (v(0, j) - u(0, j)); });
    Team::multiply(values(kOut), keys(kQ), s, false);
  }

  /// Products of gates, unlike differences of sums of g, stay exact however strong the decay.
  WG_TEAMWORK void find_decays() const {
    const Tile decay = square(kDecay);
    const float* const gate = scratch_[kGate];
    float *const entry = scratch_[kEntry], *const exit = scratch_[kExit];
    const int n = n_;
    Team::each(1, n + 1, [=](int /*row*/, int j) {
      float product = 1;
      if (j == n) {
        for (int i = 0; i < n; ++i) entry[i] = product = flushed(product * gate[i]);
        return;
      }
      for (int i = 0; i <= j; ++i) decay(i, j) = i == j ? 1 : 0;
      for (int i = j + 1; i < n; ++i) decay(i, j) = product = flushed(product * gate[i]);
      exit[j] = product;
    });
  }

  /// What both passes need: U, and R = V - entry * K S in V's place.
  WG_TEAMWORK void solve_chunk(const Tile& s) const {
    const Tile k = keys(kK), r = values(kR), u = values(kU);
    const Tile decay = square(kDecay), gram = square(kGram), system = square(kSystem),
               scores = square(kScores);
    const float *const beta = scratch_[kBeta], *const entry = scratch_[kEntry];
    find_decays();
    Team::multiply(gram, k, k.t(), false);
    Team::multiply(scores, keys(kQ), k.t(), false);
    Team::each(n_, n_, [=](int i, int j) {
      gram(i, j) *= decay(i, j) * (i != j ? 1.0F : 0.0F);
      system(i, j) = beta[i] * gram(i, j);
      scores(i, j) *= decay(i, j);
    });
    Team::multiply(u, k, s, false);
    Team::each(n_, u.columns, [=](int i, int j) {
      r(i, j) -= entry[i] * u(i, j);
      u(i, j) = beta[i] * r(i, j);
    });
    Team::solve(u, system);
  }

  WG_TEAMWORK void forward_chunk(const Tile& s) const {
    const Tile u = values(kU), out = values(kOut);
    solve_chunk(s);
    Team::multiply(out, keys(kQ), s, false);
    scale_rows(out, scratch_[kEntry]);
    Team::multiply(out, square(kScores), u, true);
    scale_rows(u, scratch_[kExit]);
    scale(s, scratch_[kEntry][n_ - 1]);
    Team::multiply(s, keys(kK).t(), u, true);
  }

  /// `ds` comes as the gradient of the next chunk's S, and leaves as that of `s`.
  WG_TEAMWORK void backward_chunk(const Tile& s, const Tile& ds) const {
    const Tile q = keys(kQ), k = keys(kK), dq = keys(kDq), dk = keys(kDk);
    const Tile u = values(kU), w = values(kW), dout = values(kOut);
    const Tile decay = square(kDecay), gram = square(kGram), system = square(kSystem),
               scores = square(kScores);
    const Tile dscores = square(kDscores), dsystem = square(kDsystem);
    const float *const beta = scratch_[kBeta], *const entry = scratch_[kEntry], *const exit = scratch_[kExit];
    float *const a = scratch_[kDotsA], *const b = scratch_[kDotsB];
    solve_chunk(s);
    load(dout, on_.dout, on_.heads);

    // W is the gradient of the system's right-hand side.
    Team::multiply(w, k, ds, false);
    scale_rows(w, exit);
    Team::dots(scratch_[kDotsC], u, w);
    Team::multiply(w, scores.t(), dout, true);
    Team::solve(w, system.t());
    Team::multiply(dscores, dout, u.t(), false);
    Team::multiply(dsystem, w, u.t(), false);  // with the opposite sign
    Team::dots(a, w, values(kR));
    Team::dots(b, dsystem, gram);
    Team::each(1, n_, [=](int /*row*/, int i) { a[i] -= b[i]; });
    store(on_.dbeta, column(kDotsA));
    scale_rows(w, beta);
    store(on_.dv, w);

    // The scores give way to the gradient of log(decay), and the other two become those of Q K' and K K'.
    Team::each(n_, n_, [=](int i, int j) {
      scores(i, j) = dscores(i, j) * scores(i, j) - dsystem(i, j) * system(i, j);
      dscores(i, j) *= decay(i, j);
      dsystem(i, j) *= -beta[i] * decay(i, j);
    });
    Team::each(n_, n_, [=](int i, int j) { gram(i, j) = i != j ? dsystem(i, j) + dsystem(j, i) : 0; });
    scale_rows(dout, entry);
    scale_rows(w, entry, -1);
    scale_rows(u, exit);
    Team::multiply(dq, dout, s.t(), false);
    Team::multiply(dk, w, s.t(), false);
    Team::dots(a, q, dq);
    Team::dots(b, k, dk);
    Team::dots(scratch_[kDotsD], ds, s);
    store_gate_gradients();

    Team::multiply(dq, dscores, k, true);
    store(on_.dq, dq);
    Team::multiply(dk, dscores.t(), q, true);
    Team::multiply(dk, gram, k, true);
    Team::multiply(dk, u, ds.t(), true);
    store(on_.dk, dk);
    scale(ds, entry[n_ - 1]);
    Team::multiply(ds, q.t(), dout, true);
    Team::multiply(ds, k.t(), w, true);
  }

  /// A token's g gets the gradient of the log of each decay that has its gate as a factor. Those of
  /// entry[i] are in the first two vectors of dots, that of exit[j] in the third, and the state's in the
  /// last.
  WG_TEAMWORK void store_gate_gradients() const {
    const Tile spans = square(kScores);
    float *const a = scratch_[kDotsA], *const of_state = scratch_[kDotsD];
    const float *const b = scratch_[kDotsB], *const of_exit = scratch_[kDotsC];
    const float kept = scratch_[kEntry][n_ - 1];
    const int n = n_, key_dim = scratch_.key_dim;
    // spans(i, l) becomes the sum over the decays that end at i and begin before l.
    Team::each(1, n + 1, [=](int /*row*/, int i) {
      float sum = i < n ? a[i] + b[i] : 0;
      if (i == n) {
        for (int row = 0; row < key_dim; ++row) sum += of_state[row];
        of_state[0] = kept * sum;
        return;
      }
      for (int l = 0; l <= i; ++l) {
        const float term = spans(i, l);
        spans(i, l) = sum;
        sum += term;
      }
    });
    Team::each(1, n, [=](int /*row*/, int l) {
      float sum = of_state[0];
      for (int i = 0; i < n; ++i) sum += i < l ? of_exit[i] : spans(i, l);
      a[l] = sum;
    });
    store(on_.dg, column(kDotsA));
  }

  const Operands& on_;
  DeltaScratch scratch_;
  int64_t task_;
  int64_t first_ = 0;  // the chunk's first token, counting through the batch
  int n_ = 0;          // its tokens
};

}  // namespace wg::kernels::detail
