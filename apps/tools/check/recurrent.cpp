// The causal convolution and the delta rule, each against its definition, a token at a time.
#include <array>
#include <cmath>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/convolution.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/kernels/delta_rule.h>

namespace wg::check {
namespace {

/// Rows of tokens in random documents of about `mean` tokens, or with 0 in none.
struct PackedRows {
  PackedRows(Trial& trial, int64_t batch, int64_t length, int64_t mean) {
    std::vector<int32_t> ids;
    for (int64_t token = 0; token < batch * length; ++token) {
      const bool begins = token % length == 0 || (mean > 0 && trial.dice.between(1, mean) == 1);
      first.push_back(begins ? token : first.back());
      ids.push_back(static_cast<int32_t>(first.back()));
    }
    if (mean > 0)
      documents = kernels::Documents(Tensor::from_vector(ids, {batch, length}, int32, trial.device()));
  }

  std::vector<int64_t> first;  ///< The first token of each one's document, counting through the batch.
  kernels::Documents documents;
};

struct ConvCase {
  int64_t batch, length, channels, width;
  Form x, dx, dweight;
  int64_t document_length = 0;
};

void add_conv(Table& table, const ConvCase& c) {
  const std::string name =
      fmt::format("[{}, {}, {}] {} by {} taps, documents of {}, dx {}, dweight {}", c.batch, c.length,
                  c.channels, c.x, c.width, c.document_length, c.dx, c.dweight);
  table.add(name, [c](Trial& trial) {
    const Shape shape = {c.batch, c.length, c.channels}, taps = {c.channels, 1, c.width};
    const Operand x = trial.input(shape, c.x), dy = trial.input(shape, c.x), weight = trial.input(taps, c.x);
    const PackedRows rows(trial, c.batch, c.length, c.document_length);
    std::vector<double> y(shape.numel()), dx(shape.numel()), dweight(taps.numel());
    for (int64_t at = 0; at < shape.numel(); ++at) {
      const int64_t token = at / c.channels, channel = at % c.channels;
      for (int64_t w = 0; w < c.width; ++w) {
        const int64_t source = token - (c.width - 1) + w, from = source * c.channels + channel;
        if (source < rows.first[token]) continue;
        y[at] += weight[channel * c.width + w] * x[from];
        dx[from] += weight[channel * c.width + w] * dy[at];
        dweight[channel * c.width + w] += dy[at] * x[from];
      }
    }
    trial.expect("y", kernels::causal_conv(x.tensor, weight.tensor, rows.documents), shape, c.x.dtype, y);
    const Operand got_dx = trial.output(shape, c.dx), got_dweight = trial.output(taps, c.dweight);
    kernels::causal_conv_backward(got_dx.sink(), got_dweight.sink(), dy.tensor, x.tensor, weight.tensor,
                                  rows.documents);
    trial.expect("dx", got_dx, dx);
    trial.expect("dweight", got_dweight, dweight, {std::sqrt(c.batch * c.length)});
  });
}

void add_fixed_convs(Table& table) {
  for (const DType dtype : {fp32, bf16, fp16}) {
    add_conv(table, {1, 1, 8, 4, {dtype}, {dtype}, {fp32}});
    add_conv(table, {2, 9, 13, 4, {dtype, ragged}, adding(dtype, shifted), adding(fp32), 3});
    add_conv(table, {3, 5, 16, 1, {dtype}, {fp32, transposed}, adding(dtype)});
  }
  add_conv(table, {2, 3, 5, 7, {fp32}, {fp32}, {fp32}});
  // Several bands of rows, and several strips of channels.
  add_conv(table, {2, 601, 40, 3, {bf16}, {bf16}, adding(fp32), 50});
}

void add_random_conv(Table& table, Dice& dice) {
  add_conv(table, {dice.between(1, 3), dice.size(12), dice.size(24), dice.between(1, 5), dice.input(),
                   dice.sink(), dice.sink(), dice.pick({0, 2, 6})});
}

struct DeltaCase {
  int64_t batch, length, key_heads, heads, key_dim, value_dim;
  Form in, grad;
  int64_t document_length = 0;
  double decay = 0.1;  ///< The typical size of g.
};

enum DeltaPart { kQ, kK, kV, kG, kBeta, kDeltaParts };

/// One head of one sequence in fp64. Its results are added to `out` and `grads`.
class ExactDelta {
 public:
  using Inputs = std::array<Operand, kDeltaParts>;
  using Gradients = std::array<std::vector<double>, kDeltaParts>;

  ExactDelta(const DeltaCase& c, const Inputs& in, const PackedRows& rows, int64_t sequence, int64_t head)
      : c_(c), in_(in), rows_(rows), first_(sequence * c.length), head_(head) {}

  void forward(std::vector<double>& out) {
    std::vector<double> s(c_.key_dim * c_.value_dim);
    for (int64_t t = first_; t < first_ + c_.length; ++t) {
      for (double& element : s) element *= gate(t);
      Step& step = steps_.emplace_back(Step{s});
      for (int64_t j = 0; j < c_.value_dim; ++j) {
        double r = in_[kV][value(t) + j];
        for (int64_t i = 0; i < c_.key_dim; ++i) r -= s[cell(i, j)] * in_[kK][key(t) + i];
        step.r.push_back(r);
        for (int64_t i = 0; i < c_.key_dim; ++i) {
          s[cell(i, j)] += in_[kBeta][scalar(t)] * in_[kK][key(t) + i] * r;
          out[value(t) + j] += s[cell(i, j)] * in_[kQ][key(t) + i];
        }
      }
    }
  }

  void backward(Gradients& grads, const Operand& dout) const {
    std::vector<double> d(c_.key_dim * c_.value_dim);
    for (int64_t t = first_ + c_.length - 1; t >= first_; --t) {
      const auto& [decayed, r] = steps_[t - first_];
      const double beta = in_[kBeta][scalar(t)], *k = &in_[kK].values[key(t)];
      for (int64_t j = 0; j < c_.value_dim; ++j) {
        double u = 0;
        for (int64_t i = 0; i < c_.key_dim; ++i) {
          d[cell(i, j)] += in_[kQ][key(t) + i] * dout[value(t) + j];
          grads[kQ][key(t) + i] += (decayed[cell(i, j)] + beta * k[i] * r[j]) * dout[value(t) + j];
          u += d[cell(i, j)] * k[i];
        }
        grads[kBeta][scalar(t)] += u * r[j];
        grads[kV][value(t) + j] = beta * u;
        for (int64_t i = 0; i < c_.key_dim; ++i) {
          grads[kK][key(t) + i] += beta * (d[cell(i, j)] * r[j] - decayed[cell(i, j)] * u);
          d[cell(i, j)] -= k[i] * beta * u;
          grads[kG][scalar(t)] += d[cell(i, j)] * decayed[cell(i, j)];
          d[cell(i, j)] *= gate(t);
        }
      }
    }
  }

 private:
  struct Step {
    std::vector<double> decayed, r;
  };

  int64_t scalar(int64_t t) const { return t * c_.heads + head_; }
  int64_t value(int64_t t) const { return scalar(t) * c_.value_dim; }
  int64_t key(int64_t t) const { return (t * c_.key_heads + head_ / (c_.heads / c_.key_heads)) * c_.key_dim; }
  int64_t cell(int64_t i, int64_t j) const { return i * c_.value_dim + j; }
  double gate(int64_t t) const { return rows_.first[t] == t ? 0 : std::exp(in_[kG][scalar(t)]); }

  const DeltaCase& c_;
  const Inputs& in_;
  const PackedRows& rows_;
  int64_t first_, head_;
  std::vector<Step> steps_;
};

/// Queries and keys have a length of 1, as in a layer.
ExactDelta::Inputs delta_inputs(Trial& trial, const DeltaCase& c) {
  const Shape keys = {c.batch, c.length, c.key_heads, c.key_dim}, scalars = {c.batch, c.length, c.heads};
  const auto unit_vectors = [&] {
    std::vector<double> x = trial.dice.values(keys.numel());
    for (int64_t at = 0; at < keys.numel(); at += c.key_dim) {
      double squares = 1e-6;
      for (int64_t i = at; i < at + c.key_dim; ++i) squares += x[i] * x[i];
      for (int64_t i = at; i < at + c.key_dim; ++i) x[i] /= std::sqrt(squares);
    }
    return trial.input(keys, c.in, x);
  };
  std::vector<double> g = trial.dice.values(scalars.numel()), beta = trial.dice.values(scalars.numel());
  for (double& x : g) x = -c.decay * x * x;
  for (double& x : beta) x = 1 / (1 + std::exp(-x));
  return {unit_vectors(), unit_vectors(), trial.input(scalars.inserted(-1, c.value_dim), c.in),
          trial.input(scalars, {fp32, c.in.layout}, g), trial.input(scalars, c.in, beta)};
}

void add_delta(Table& table, const DeltaCase& c) {
  const std::string name = fmt::format(
      "batch {}, {} tokens, {}/{} heads of {} by {} {}, documents of {}, decay {}, gradients {}", c.batch,
      c.length, c.heads, c.key_heads, c.key_dim, c.value_dim, c.in, c.document_length, c.decay, c.grad);
  table.add(name, [c](Trial& trial) {
    const ExactDelta::Inputs in = delta_inputs(trial, c);
    const Shape shape = in[kV].tensor.shape();
    const Operand dout = trial.input(shape, c.in);
    const PackedRows rows(trial, c.batch, c.length, c.document_length);
    std::vector<double> out(shape.numel());
    ExactDelta::Gradients exact;
    std::array<Operand, kDeltaParts> grads;
    for (int part = 0; part < kDeltaParts; ++part) {
      exact[part].resize(in[part].values.size());
      grads[part] = trial.output(in[part].tensor.shape(), c.grad);
    }
    for (int64_t task = 0; task < c.batch * c.heads; ++task) {
      ExactDelta head(c, in, rows, task / c.heads, task % c.heads);
      head.forward(out);
      head.backward(exact, dout);
    }

    const auto tokens = [&](int64_t begin, int64_t end) -> kernels::DeltaInputs {
      const auto part = [&](DeltaPart which) { return in[which].tensor.slice(1, begin, end); };
      return {part(kQ), part(kK), part(kV), part(kG), part(kBeta), rows.documents};
    };
    const kernels::DeltaResult result = kernels::delta_rule(tokens(0, c.length));
    trial.expect("out", result.out, shape, c.in.dtype, out);
    kernels::delta_rule_backward(
        {grads[kQ].sink(), grads[kK].sink(), grads[kV].sink(), grads[kG].sink(), grads[kBeta].sink()},
        dout.tensor, tokens(0, c.length), result.states);
    constexpr std::array kNames = {"dq", "dk", "dv", "dg", "dbeta"};
    for (int part = 0; part < kDeltaParts; ++part)
      trial.expect(kNames[part], grads[part], exact[part], {std::sqrt(c.value_dim * c.heads / c.key_heads)});
    if (c.document_length > 0 || c.length < 3) return;

    // Generation: a prompt, one token, and then more.
    const Tensor state = Tensor::zeros({c.batch, c.heads, c.key_dim, c.value_dim}, fp32, trial.device());
    const Tensor pieces = Tensor::empty_like(result.out);
    const std::array<int64_t, 4> edges = {0, c.length / 2, c.length / 2 + 1, c.length};
    for (size_t i = 0; i + 1 < edges.size(); ++i) {
      kernels::copy_into(pieces.slice(1, edges[i], edges[i + 1]),
                         kernels::run_delta_rule(tokens(edges[i], edges[i + 1]), state));
    }
    trial.expect("out in pieces", pieces, shape, c.in.dtype, out);
  });
}

void add_fixed_deltas(Table& table) {
  for (const DType dtype : {fp32, bf16, fp16}) {
    add_delta(table, {1, 1, 1, 1, 8, 8, {dtype}, {dtype}});
    add_delta(table, {2, 7, 1, 2, 5, 3, {dtype, ragged}, adding(fp32, shifted), 3});
  }
  // A whole chunk, a last chunk of one token, and three chunks with documents that cross their edges.
  add_delta(table, {1, 64, 1, 1, 8, 8, {fp32}, {fp32}});
  add_delta(table, {1, 65, 1, 1, 4, 12, {bf16}, adding(bf16, padded), 0, 0});
  add_delta(table, {1, 150, 1, 1, 8, 4, {bf16}, {fp32}, 40, 0.01});
  // Decays whose sums over a chunk are far outside exp()'s range.
  add_delta(table, {1, 70, 1, 1, 4, 4, {fp32}, {fp32}, 0, 30});
  // More than one square of a GPU's products.
  add_delta(table, {1, 6, 1, 1, 70, 66, {bf16}, {fp32}});
}

void add_random_delta(Table& table, Dice& dice) {
  const int64_t key_heads = dice.between(1, 2);
  add_delta(table, {1, dice.between(0, 7) == 0 ? dice.between(60, 70) : dice.size(12), key_heads,
                    dice.between(key_heads, 2), dice.size(12), dice.size(12), dice.input(), dice.sink(),
                    dice.pick({0, 0, 5, 30}), dice.pick({0.01, 0.3, 5.0})});
}

}  // namespace

const Family kConvolution = {"convolution", add_fixed_convs, add_random_conv};
const Family kDeltaRule = {"delta_rule", add_fixed_deltas, add_random_delta};

}  // namespace wg::check
