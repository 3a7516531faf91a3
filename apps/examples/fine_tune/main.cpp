// A whole LoRA tune: `widegrad train --model MODEL --data DATA --out RUN --lora-rank 8` as a program.
// Ctrl-C saves and stops, and running it again resumes. Under torchrun, srun or mpirun it is data-parallel.
#include <iostream>

#include <widegrad/widegrad.h>

using namespace wg;

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: fine_tune MODEL DATA RUN\n";
    return 2;
  }
  const train::Job job{.model = argv[1], .data = {argv[2]}, .out = argv[3], .lora = {.rank = 8}};
  const train::TrainResult result = job.train();
  if (result.first_rank && result.last)
    fmt::print("step {} of {}, loss {:.4f}\n", result.step, result.steps, result.last->loss);
  return 0;
} catch (const InputError& error) {
  logging::error("{}", error.what());
  return 2;
} catch (const std::exception& error) {
  logging::error("{}", error.what());
  return 1;
}
