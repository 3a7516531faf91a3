#include <widegrad/kernels/cpu/product.h>
#include <widegrad/kernels/delta_chunks.h>

namespace wg::kernels::cpu {
namespace {

using kernels::detail::Tile;

/// The team of DeltaHead that is one thread.
struct OneThread {
  using In = Reader;
  using Out = Writer;

  template <class F>
  static void each(int rows, int columns, F f) {
    for (int i = 0; i < rows; ++i) {
#pragma GCC ivdep
      for (int j = 0; j < columns; ++j) f(i, j);
    }
  }

  static void multiply(const Tile& c, const Tile& a, const Tile& b, bool add) {
    const auto matrix = [](const Tile& x) {
      return x.turned ? row_major(x.data, x.columns).t() : row_major(x.data, x.columns);
    };
    cpu::multiply(
        {c.data, c.columns, add, matrix(a), matrix(b), c.rows, c.columns, a.turned ? a.rows : a.columns});
  }

  static void dots(float* out, const Tile& a, const Tile& b) {
    const Simd& v = simd();
    for (int i = 0; i < a.rows; ++i) out[i] = v.dot(&a(i, 0), &b(i, 0), a.columns);
  }

  static void solve(const Tile& x, const Tile& a) {
    const Simd& v = simd();
    for (int step = 1; step < x.rows; ++step) {
      const int i = a.turned ? x.rows - 1 - step : step, first = a.turned ? i + 1 : 0;
      for (int j = first; j < first + step; ++j)
        v.add_scaled(&x(i, 0), &x(j, 0), -(a.turned ? a(j, i) : a(i, j)), x.columns);
    }
  }

  static void load(const Tile& x, const Reader& from, int64_t at, int64_t pitch) {
    for (int i = 0; i < x.rows; ++i) from.load(at + i * pitch, x.columns, &x(i, 0));
  }
  static void store(const Tile& x, const Writer& to, int64_t at, int64_t pitch) {
    for (int i = 0; i < x.rows; ++i) to.store(at + i * pitch, x.columns, &x(i, 0));
  }
};

}  // namespace

void delta_rule_pass(const DeltaPass& pass) {
  using Head = kernels::detail::DeltaHead<OneThread>;
  const Head::Operands operands(pass, [](const Tensor& x, bool written) -> void* {
    if (!x.defined()) return nullptr;
    return written ? x.mutable_bytes() : const_cast<std::byte*>(x.bytes());
  });
  parallel_for(operands.teams, 1, [&](int64_t team, int64_t end) {
    for (int64_t task = operands.tasks * team / operands.teams; task < operands.tasks * end / operands.teams;
         ++task) {
      Head head(operands, team, task);
      pass.dout.defined() ? head.backward() : head.forward();
    }
  });
}

}  // namespace wg::kernels::cpu
