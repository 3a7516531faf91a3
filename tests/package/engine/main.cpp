// Trains a GPT with the engine alone, and prints each step's loss:  engine RANKS
#include <widegrad/dist/launch.h>
#include <widegrad/nn/gpt.h>
#include <widegrad/optim/adamw.h>
#include <widegrad/optim/optimizer.h>

using namespace wg;

void halve(const Tensor& x);

/// Rows that count upwards. Row r begins with 8 r + `shift`.
Tensor counting(int first_row, int rows, int shift) {
  std::vector<int32_t> ids;
  for (int row = first_row; row < first_row + rows; ++row)
    for (int i = 0; i < 8; ++i) ids.push_back((8 * row + i + shift) % 16);
  return Tensor::from_vector(ids, {rows, 8});
}

int main(int argc, char** argv) {
  const int count = argc > 1 ? std::stoi(argv[1]) : 1;
  if (count > 1 && !dist::launched()) return dist::supervise(count, dist::own_command());
  const auto ranks = dist::join({.device = "cpu"});

  nn::Gpt model({.vocab_size = 16, .context_length = 8, .layers = 1, .width = 16, .heads = 2});
  optim::Optimizer optimizer(model.parameters(), optim::adamw(), {.recipe = optim::parse_recipe("fp32")},
                             ranks);
  const int share = 2 / ranks->size(), first = share * ranks->rank();
  for (int step = 0; step < 20; ++step) {
    const Variable loss = model.loss(counting(first, share, 0), counting(first, share, 1));
    optimizer.backward(loss);
    optimizer.step(0.01);

    const Tensor mean = Tensor::full({1}, loss.item());
    ranks->all_reduce(mean, "loss").wait();
    if (ranks->size() == 2) halve(mean);
    if (ranks->rank() == 0) fmt::print("{}\n", mean.item());
  }
  return ranks->size() == count ? 0 : 1;
}
