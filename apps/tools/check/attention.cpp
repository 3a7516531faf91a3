#include <cmath>
#include <numeric>
#include <optional>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/attention.h>

namespace wg::check {
namespace {

/// An AttentionMask, with random documents.
struct MaskCase {
  bool causal = true;
  int64_t window = 0;
  /// The documents' mean length, or 0 for none.
  int64_t document_length = 0;
  /// How far their bound is above their number. Without it they have no bound.
  std::optional<int64_t> spare;

  std::string name() const {
    std::string text = causal ? "" : ", not causal";
    if (window > 0) text += fmt::format(", window {}", window);
    if (document_length > 0) text += fmt::format(", documents of about {}", document_length);
    if (spare) text += fmt::format(" with a bound {} above their number", *spare);
    return text;
  }
};

struct AttentionCase {
  int64_t batch, queries, keys, heads, kv_heads, dim;
  Form in, grad;
  /// Whether q, k and v are slices of one projection, and their gradients of another.
  bool packed = true;
  /// The deviation of the scores.
  double sharpness = 1;
  MaskCase mask;
  int64_t value_dim = dim;  ///< Another one needs separate operands.

  int64_t dim_of(int part) const { return part == 2 ? value_dim : dim; }
};

/// Two ids take turns, so that equal ids do not make one document, within a row or across two.
std::vector<int32_t> document_ids(const AttentionCase& c, Dice& dice) {
  std::vector<int32_t> ids(c.batch * c.keys, 7);
  for (size_t i = 1; c.mask.document_length > 0 && i < ids.size(); ++i) {
    ids[i] = dice.between(1, c.mask.document_length) == 1 ? -ids[i - 1] : ids[i - 1];
  }
  return ids;
}

/// Makes the mask, and checks its documents' positions.
kernels::AttentionMask checked_mask(Trial& trial, const AttentionCase& c, const std::vector<int32_t>& ids) {
  if (c.mask.document_length == 0) return {c.mask.causal, c.mask.window};
  std::vector<double> positions(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i % c.keys != 0 && ids[i] == ids[i - 1]) positions[i] = positions[i - 1] + 1;
  }
  const kernels::Documents documents(Tensor::from_vector(ids, {c.batch, c.keys}, int32, trial.device()),
                                     c.mask.spare ? std::ranges::count(positions, 0) + *c.mask.spare : 0);
  trial.expect("positions", documents.positions(), {c.batch, c.keys}, int32, positions);
  return {c.mask.causal, c.mask.window, documents};
}

/// The keys that query i sees, from the mask's definition rather than from anything that the backends share.
std::vector<int64_t> keys_seen(const kernels::AttentionMask& mask, std::span<const int32_t> ids, int64_t i) {
  std::vector<int64_t> seen;
  for (int64_t j = 0; j < std::ssize(ids); ++j) {
    if ((mask.causal && j > i) || (mask.window > 0 && std::abs(i - j) >= mask.window)) continue;
    const auto between = ids.subspan(std::min(i, j), std::abs(i - j) + 1);
    if (std::ranges::count(between, ids[i]) == std::ssize(between)) seen.push_back(j);
  }
  return seen;
}

/// q, k and v, or their gradients: one operand [batch, keys, heads, dim] for each, or one for all three.
class Triple {
 public:
  Triple(const AttentionCase& c, const std::function<Operand(const Shape&)>& make) : c_(c) {
    if (c.packed) {
      operands = {make({c.batch, c.keys, c.heads + 2 * c.kv_heads, c.dim})};
    } else {
      for (int part = 0; part < 3; ++part)
        operands.push_back(make({c.batch, c.keys, heads(part), c.dim_of(part)}));
    }
  }

  int owner(int part) const { return c_.packed ? 0 : part; }
  Tensor tensor(int part) const {
    return operands[owner(part)].tensor.slice(2, first_head(part), first_head(part) + heads(part));
  }
  /// Where a row starts among its operand's values.
  int64_t at(int part, int64_t sequence, int64_t position, int64_t head) const {
    const int64_t stored_heads = c_.packed ? c_.heads + 2 * c_.kv_heads : heads(part);
    return ((sequence * c_.keys + position) * stored_heads + first_head(part) + head) * c_.dim_of(part);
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

ExactAttention exact_attention(const AttentionCase& c, double scale, const kernels::AttentionMask& mask,
                               std::span<const int32_t> ids, const Triple& in, const Operand& dout) {
  ExactAttention exact = {std::vector<double>(dout.values.size())};
  for (const Operand& operand : in.operands) exact.grads.emplace_back(operand.values.size());
  const auto dot = [](int64_t n, const double* a, const double* b) {
    return std::inner_product(a, a + n, b, 0.0);
  };
  const auto add = [](int64_t n, double* sum, double weight, const double* x) {
    for (int64_t i = 0; i < n; ++i) sum[i] += weight * x[i];
  };
  for (int64_t row = 0; row < c.batch * c.heads * c.queries; ++row) {
    const int64_t sequence = row / (c.heads * c.queries), head = row / c.queries % c.heads,
                  query = row % c.queries;
    const int64_t own = c.keys - c.queries + query;
    const auto at = [&](int part, int64_t position) {
      return in.at(part, sequence, position, part == 0 ? head : head / (c.heads / c.kv_heads));
    };
    const auto value = [&](int part, int64_t t) { return &in.operands[in.owner(part)].values[at(part, t)]; };
    const auto grad = [&](int part, int64_t t) { return &exact.grads[in.owner(part)][at(part, t)]; };

    const std::vector<int64_t> seen = keys_seen(mask, ids.subspan(sequence * c.keys, c.keys), own);
    std::vector<double> weights(c.keys);
    for (const int64_t t : seen) weights[t] = std::exp(scale * dot(c.dim, value(0, own), value(1, t)));
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    exact.stats.push_back(std::log(total));
    const int64_t first = ((sequence * c.queries + query) * c.heads + head) * c.value_dim;
    double* out = &exact.out[first];
    const double* upstream = &dout.values[first];
    for (const int64_t t : seen) add(c.value_dim, out, weights[t] / total, value(2, t));
    for (const int64_t t : seen) {
      const double p = weights[t] / total,
                   dscore = scale * p *
                            (dot(c.value_dim, upstream, value(2, t)) - dot(c.value_dim, upstream, out));
      add(c.dim, grad(0, own), dscore, value(1, t));
      add(c.dim, grad(1, t), dscore, value(0, own));
      add(c.value_dim, grad(2, t), p, upstream);
    }
  }
  return exact;
}

void add_attention(Table& table, const AttentionCase& c) {
  const std::string name = fmt::format(
      "batch {}, {} queries, {} keys, {}/{} heads of {}, {} {}, sharpness {}, gradients {}{}", c.batch,
      c.queries, c.keys, c.heads, c.kv_heads, c.dim, c.packed ? "packed" : "separate", c.in, c.sharpness,
      c.grad, c.mask.name() + (c.value_dim != c.dim ? fmt::format(", values of {}", c.value_dim) : ""));
  table.add(name, [c](Trial& trial) {
    const Shape shape = {c.batch, c.queries, c.heads, c.value_dim};
    const auto scale = static_cast<float>(c.sharpness / std::sqrt(c.dim));
    const Triple qkv(c, [&](const Shape& stored) { return trial.input(stored, c.in); });
    const Operand dout = trial.input(shape, c.in);
    const std::vector<int32_t> ids = document_ids(c, trial.dice);
    const kernels::AttentionMask mask = checked_mask(trial, c, ids);
    const ExactAttention exact = exact_attention(c, scale, mask, ids, qkv, dout);

    // Flash attention rounds probabilities and their gradients to 16 bits to multiply them on tensor cores.
    Noise noise = {2 * c.sharpness};
    if (trial.device().is_cuda()) noise.unit += rounding_error(c.in.dtype);
    const kernels::AttentionInputs in = {qkv.tensor(0).slice(1, c.keys - c.queries, c.keys), qkv.tensor(1),
                                         qkv.tensor(2), scale, mask};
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
    // Values of another size than the keys.
    add_attention(table, {2, 19, 19, 4, 2, 24, {dtype}, {dtype}, false, 1, {true, 0, 6, 0}, 16});
    add_attention(table, {1, 53, 53, 2, 2, 5, {dtype, ragged}, adding(fp32), false, 1, {}, 11});
    add_attention(table, {2, 1, 21, 2, 1, 16, {dtype}, {dtype}, false, 1, {}, 8});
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

  for (const bool causal : {true, false}) {
    for (const MaskCase& mask : std::vector<MaskCase>{{causal},
                                                      {causal, 1},
                                                      {causal, 5},
                                                      {causal, 0, 6},
                                                      {causal, 0, 6, 0},
                                                      {causal, 4, 9},
                                                      {causal, 4, 9, 5}}) {
      add_attention(table, {2, 19, 19, 4, 2, 16, {bf16}, {bf16}, true, 1, mask});
      add_attention(table, {2, 11, 11, 2, 1, 5, {fp32, ragged}, adding(fp32), false, 1, mask});
      add_attention(table, {2, 3, 21, 2, 1, 8, {fp16}, {fp16}, false, 1, mask});
    }
    // Long enough for the CPU to skip keys on either side, and for a GPU's threads to share out the
    // documents.
    add_attention(table, {1, 200, 200, 1, 1, 8, {fp32}, {fp32}, true, 1, {causal, 30}});
    add_attention(table, {2, 168, 168, 1, 1, 16, {bf16}, {bf16}, false, 1, {causal, 0, 40, 3}});
    add_attention(table, {1, 60, 300, 1, 1, 8, {bf16}, {bf16}, false, 1, {causal, 70, 90}});
  }
  add_attention(table, {2, 1, 90, 4, 2, 16, {bf16}, {bf16}, false, 1, {true, 17}});
  add_attention(table, {3, 8, 8, 2, 2, 8, {fp16}, adding(fp16, transposed), false, 1, {true, 0, 1, 0}});
}

void add_random_attention(Table& table, Dice& dice) {
  const int64_t queries = dice.size(16), kv_heads = dice.between(1, 2);
  MaskCase mask = {dice.between(0, 2) > 0, dice.flip() ? 0 : dice.size(12), dice.flip() ? 0 : dice.size(8)};
  if (mask.document_length > 0 && dice.flip()) mask.spare = dice.between(0, 3);
  add_attention(table, {dice.between(1, 2),
                        queries,
                        queries + dice.pick({0, 0, 1, 30}),
                        kv_heads * dice.between(1, 2),
                        kv_heads,
                        dice.size(24),
                        {dice.dtype(), dice.row_layout()},
                        {dice.dtype(), dice.row_layout(), dice.flip()},
                        dice.flip(),
                        1,
                        mask});
}

}  // namespace

const Family kAttention = {"attention", add_fixed_attentions, add_random_attention};

}  // namespace wg::check
