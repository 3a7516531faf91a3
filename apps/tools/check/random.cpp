#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/random.h>

namespace wg::check {
namespace {

struct DropoutCase {
  Shape shape;
  Form in, out;
  float probability;
  int64_t first_element;
  bool step_on_device;
};

void add_dropout(Table& table, const DropoutCase& c) {
  const std::string name =
      fmt::format("dropout {} of {} {} to {}, from element {}{}", c.probability, c.shape, c.in, c.out,
                  c.first_element, c.step_on_device ? ", step on the device" : "");
  table.add(name, [c](Trial& trial) {
    const Operand x = trial.input(c.shape, c.in), out = trial.output(c.shape, c.out);
    kernels::DropoutMask mask = {c.probability, RandomKey(5), c.first_element, 12};
    if (c.step_on_device) {
      mask.step = 5;
      mask.step_offset = trial.input({}, {int64}, {7}).tensor;
    }
    kernels::dropout_into(out.sink(), x.tensor, mask);
    std::vector<double> want;
    for (int64_t i = 0; i < c.shape.numel(); ++i) {
      const int64_t global = c.first_element + i;
      const bool kept = unit_float(mask.key.bits(global / 4, 12).word[global % 4]) >= c.probability;
      want.push_back(kept ? x[i] / (1.0 - c.probability) : 0);
    }
    trial.expect("out", out, want, {0});
  });
}

void add_fixed_dropouts(Table& table) {
  for (const DType dtype : {fp32, bf16, fp16}) {
    for (const int64_t first : {0, 1, 2, 7})
      add_dropout(table, {{7, 157}, {dtype}, {dtype}, 0.1F, first, false});
    add_dropout(table, {{100, 16}, {dtype, shifted}, adding(fp32), 0.5F, 1600, true});
    add_dropout(table,
                {{7, 13}, {dtype, transposed}, adding(dtype, ragged), 0.9F, (int64_t{1} << 35) + 3, true});
  }
  add_dropout(table, {{1}, {bf16}, {bf16}, 0.1F, 3, false});
  add_dropout(table, {{5, 9}, {bf16}, {fp32}, 0, 0, false});
  add_dropout(table, {{24, 768}, {bf16}, {bf16}, 0.1F, 768, true});
}

void add_random_dropout(Table& table, Dice& dice) {
  add_dropout(table, {dice.shape(0, 3), dice.input(), dice.sink(), dice.pick({0.1F, 0.5F, 0.75F}),
                      dice.between(0, 1000), dice.flip()});
}

}  // namespace

const Family kRandom = {"random", add_fixed_dropouts, add_random_dropout};

}  // namespace wg::check
