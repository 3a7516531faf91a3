#include <cmath>
#include <numeric>

#include <widegrad/apps/check/trial.h>
#include <widegrad/kernels/attention.h>

namespace wg::check {
namespace {

struct AttentionCase {
  int64_t batch, queries, keys, heads, kv_heads, dim;
  Form in, grad;
  /// Whether q, k and v are slices of one projection, and their gradients of another.
  bool packed = true;
  /// The deviation of the scores.
  double sharpness = 1;
};

/// q, k and v, or their gradients: one operand [batch, keys, heads, dim] for each, or one for all three.
class Triple {
 public:
  Triple(const AttentionCase& c, const std::function<Operand(const Shape&)>& make) : c_(c) {
    if (c.packed) {
      operands = {make({c.batch, c.keys, c.heads + 2 * c.kv_heads, c.dim})};
    } else {
      for (int part = 0; part < 3; ++part) operands.push_back(make({c.batch, c.keys, heads(part), c.dim}));
    }
  }

  int owner(int part) const { return c_.packed ? 0 : part; }
  Tensor tensor(int part) const {
    return operands[owner(part)].tensor.slice(2, first_head(part), first_head(part) + heads(part));
  }
  /// Where a row starts among its operand's values.
  int64_t at(int part, int64_t sequence, int64_t position, int64_t head) const {
    const int64_t stored_heads = c_.packed ? c_.heads + 2 * c_.kv_heads : heads(part);
    return ((sequence * c_.keys + position) * stored_heads + first_head(part) + head) * c_.dim;
  }

  std::vector<Operand> operands;

 private:
  int64_t heads(int part) const { return part == 0 ? c_.heads : c_.kv_heads; }
  int64_t first_head(int part) const {
    return c_.packed && part > 0 ? c_.heads + (part - 1) * c_.kv_heads : 0;
  }

  AttentionCase c_;
};

struct ExactAttention {
  std::vector<double> out, stats;
  std::vector<std::vector<double>> grads;  ///< One for each of the inputs' operands.
};

ExactAttention exact_attention(const AttentionCase& c, double scale, const Triple& in, const Operand& dout) {
  ExactAttention exact = {std::vector<double>(dout.values.size())};
  for (const Operand& operand : in.operands) exact.grads.emplace_back(operand.values.size());
  const auto dot = [&](const double* a, const double* b) { return std::inner_product(a, a + c.dim, b, 0.0); };
  const auto add = [&](double* sum, double weight, const double* x) {
    for (int64_t i = 0; i < c.dim; ++i) sum[i] += weight * x[i];
  };
  for (int64_t row = 0; row < c.batch * c.heads * c.queries; ++row) {
    const int64_t sequence = row / (c.heads * c.queries), head = row / c.queries % c.heads,
                  query = row % c.queries;
    const int64_t last = c.keys - c.queries + query;
    const auto at = [&](int part, int64_t position) {
      return in.at(part, sequence, position, part == 0 ? head : head / (c.heads / c.kv_heads));
    };
    const auto value = [&](int part, int64_t t) { return &in.operands[in.owner(part)].values[at(part, t)]; };
    const auto grad = [&](int part, int64_t t) { return &exact.grads[in.owner(part)][at(part, t)]; };

    std::vector<double> weights;
    for (int64_t t = 0; t <= last; ++t) weights.push_back(std::exp(scale * dot(value(0, last), value(1, t))));
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    exact.stats.push_back(std::log(total));
    const int64_t first = ((sequence * c.queries + query) * c.heads + head) * c.dim;
    double* out = &exact.out[first];
    const double* upstream = &dout.values[first];
    for (int64_t t = 0; t <= last; ++t) add(out, weights[t] / total, value(2, t));
    for (int64_t t = 0; t <= last; ++t) {
      const double p = weights[t] / total,
                   dscore = scale * p * (dot(upstream, value(2, t)) - dot(upstream, out));
      add(grad(0, last), dscore, value(1, t));
      add(grad(1, t), dscore, value(0, last));
      add(grad(2, t), p, upstream);
    }
  }
  return exact;
}

void add_attention(Table& table, const AttentionCase& c) {
  const std::string name =
      fmt::format("batch {}, {} queries, {} keys, {}/{} heads of {}, {} {}, sharpness {}, gradients {}",
                  c.batch, c.queries, c.keys, c.heads, c.kv_heads, c.dim, c.packed ? "packed" : "separate",
                  c.in, c.sharpness, c.grad);
  table.add(name, [c](Trial& trial) {
    const Shape shape = {c.batch, c.queries, c.heads, c.dim};
    const auto scale = static_cast<float>(c.sharpness / std::sqrt(c.dim));
    const Triple qkv(c, [&](const Shape& stored) { return trial.input(stored, c.in); });
    const Operand dout = trial.input(shape, c.in);
    const ExactAttention exact = exact_attention(c, scale, qkv, dout);

    // Flash attention rounds probabilities and their gradients to 16 bits to multiply them on tensor cores.
    Noise noise = {2 * c.sharpness};
    if (trial.device().is_cuda()) noise.unit += rounding_error(c.in.dtype);
    const kernels::AttentionInputs in = {qkv.tensor(0).slice(1, c.keys - c.queries, c.keys), qkv.tensor(1),
                                         qkv.tensor(2), scale};
    const kernels::AttentionResult result = kernels::attention(in);
    trial.expect("out", result.out, shape, c.in.dtype, exact.out, noise);
    trial.expect("stats", result.stats, {c.batch, c.heads, c.queries}, fp32, exact.stats, {2 * c.sharpness});
    if (c.queries != c.keys) return;

    const Triple grads(c, [&](const Shape& stored) { return trial.output(stored, c.grad); });
    kernels::attention_backward(
        {{grads.tensor(0), c.grad.add}, {grads.tensor(1), c.grad.add}, {grads.tensor(2), c.grad.add}},
        dout.tensor, in, result);
    noise.terms *= c.sharpness;
    // cuDNN rounds each query head's share of dk and dv to 16 bits before it adds them up.
    if (trial.device().is_cuda() && c.in.dtype != fp32)
      noise.terms *= static_cast<double>(c.heads) / static_cast<double>(c.kv_heads);
    constexpr const char* kNames[] = {"dq", "dk", "dv"};
    for (size_t i = 0; i < grads.operands.size(); ++i) {
      trial.expect(c.packed ? "dqkv" : kNames[i], grads.operands[i], exact.grads[i], noise);
    }
  });
}

void add_fixed_attentions(Table& table) {
  for (const DType dtype : {fp32, bf16, fp16}) {
    add_attention(table, {1, 1, 1, 1, 1, 8, {dtype}, {dtype}});
    add_attention(table, {2, 7, 7, 2, 2, 16, {dtype}, {dtype}});
    add_attention(table, {2, 9, 9, 4, 2, 8, {dtype}, adding(fp32), false});
    add_attention(table, {1, 7, 7, 3, 1, 13, {dtype, ragged}, adding(dtype, shifted)});
    add_attention(table, {1, 8, 8, 2, 1, 16, {dtype, shifted}, {dtype, padded}, false});
    // Generation: one new token, and a prompt that continues a cache.
    add_attention(table, {2, 1, 37, 4, 2, 16, {dtype}, {dtype}, false});
    add_attention(table, {1, 7, 20, 2, 2, 16, {dtype}, {dtype}});
  }
  add_attention(table, {1, 100, 100, 1, 1, 20, {fp32}, {fp32}});
  add_attention(table, {1, 104, 104, 2, 1, 64, {bf16}, {bf16}});
  add_attention(table, {1, 16, 16, 2, 2, 128, {bf16}, {bf16}});
  add_attention(table, {1, 55, 300, 1, 1, 8, {bf16}, {bf16}, false});
  // Scores whose exp() overflows fp32.
  add_attention(table, {1, 20, 20, 1, 1, 16, {fp32}, {fp32}, true, 40});
}

void add_random_attention(Table& table, Dice& dice) {
  const int64_t queries = dice.size(16), kv_heads = dice.between(1, 2);
  add_attention(table, {dice.between(1, 2),
                        queries,
                        queries + dice.pick({0, 0, 1, 30}),
                        kv_heads * dice.between(1, 2),
                        kv_heads,
                        dice.size(24),
                        {dice.dtype(), dice.row_layout()},
                        {dice.dtype(), dice.row_layout(), dice.flip()},
                        dice.flip()});
}

}  // namespace

const Family kAttention = {"attention", add_fixed_attentions, add_random_attention};

}  // namespace wg::check
