#include <algorithm>
#include <cmath>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/groups.h>

namespace wg::check {
namespace {

struct GroupCase {
  int64_t tokens, k, groups, in, out;
  Form x, sink;
};

/// What a token's choices give, through rows that only the kernels see: their order is the backend's.
void add_groups(Table& table, const GroupCase& c) {
  const std::string name = fmt::format("{} tokens, {} of {} groups, {} to {} {}, into {}", c.tokens, c.k,
                                       c.groups, c.in, c.out, c.x, c.sink);
  table.add(name, [c](Trial& trial) {
    const Shape choices = {c.tokens, c.k}, stack = {c.groups, c.in, c.out};
    std::vector<double> chosen(choices.numel()), sizes(c.groups);
    // Of several groups, the first stays empty.
    for (double& group : chosen)
      ++sizes[size_t(group = double(trial.dice.between(c.groups > 1 ? 1 : 0, c.groups - 1)))];
    const kernels::Groups groups(trial.input(choices, {int32}, chosen).tensor, c.groups);
    trial.expect("sizes", groups.sizes(), {c.groups}, int32, sizes, {0, 0});

    const Operand x = trial.input({c.tokens, c.in}, c.x), dy = trial.input({c.tokens, c.out}, c.x);
    const Operand gates = trial.input(choices, {fp32, c.x.layout}), weight = trial.input(stack, c.x);
    std::vector<double> y(dy.values.size()), dgates(chosen.size()), dweight(weight.values.size());
    for (int64_t choice = 0; choice < choices.numel(); ++choice) {
      const int64_t token = choice / c.k;
      for (int64_t at = 0; at < c.in * c.out; ++at) {
        const int64_t cell = int64_t(chosen[choice]) * c.in * c.out + at, to = token * c.out + at % c.out;
        const double input = x[token * c.in + at / c.out];
        y[to] += gates[choice] * input * weight[cell];
        dgates[choice] += dy[to] * input * weight[cell];
        dweight[cell] += input * gates[choice] * dy[to];
      }
    }

    const Tensor inputs = trial.output({groups.rows(), c.in}, {c.x.dtype}).tensor;
    const Tensor outputs = trial.output({groups.rows(), c.out}, {}).tensor;
    const Tensor upstream = trial.output({groups.rows(), c.out}, {fp32, c.x.layout}).tensor;
    kernels::spread_into(inputs, x.tensor, groups);
    kernels::grouped_matmul_into(outputs, inputs, weight.tensor, groups);
    kernels::spread_into(upstream, dy.tensor, groups, gates.tensor);
    const Operand got_y = trial.output({c.tokens, c.out}, c.sink), got_dgates = trial.output(choices, c.sink),
                  got_dweight = trial.output(stack, c.sink);
    kernels::collect_into(got_y.sink(), outputs, groups, gates.tensor);
    kernels::choice_dots_into(got_dgates.sink(), dy.tensor, outputs, groups);
    kernels::grouped_outer_into(got_dweight.sink(), inputs, upstream, groups);
    trial.expect("y", got_y, y, {std::sqrt(c.k * c.in)});
    trial.expect("dgates", got_dgates, dgates, {std::sqrt(c.in * c.out)});
    trial.expect("dweight", got_dweight, dweight, {std::sqrt(c.tokens * c.k)});
  });
}

void add_fixed_groups(Table& table) {
  for (const DType dtype : {fp32, bf16, fp16}) {
    add_groups(table, {1, 2, 4, 8, 8, {dtype}, {dtype}});
    add_groups(table, {21, 3, 5, 13, 7, {dtype, ragged}, adding(fp32, transposed)});
  }
  // More columns than a warp takes at once, and a group that is padded by more than 16 rows.
  add_groups(table, {3, 2, 3, 264, 260, {bf16}, adding(bf16)});
  add_groups(table, {257, 1, 1, 8, 8, {bf16}, {fp32}});
}

void add_random_groups(Table& table, Dice& dice) {
  add_groups(table, {dice.size(12), dice.between(1, 3), dice.between(1, 4), dice.size(16), dice.size(16),
                     dice.input(), dice.sink()});
}

}  // namespace

const Family kGroups = {"groups", add_fixed_groups, add_random_groups};

}  // namespace wg::check
