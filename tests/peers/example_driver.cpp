// One pass of an example's model in fp32, for test_examples.py to compare.
//
//   example_driver PRESET WEIGHTS BATCH OUT
//
// BATCH has int32 "tokens" and "targets". OUT gets the summed "loss", and each gradient under its name.
#include <iostream>

#include <widegrad/core/safetensors.h>

#include "tests/examples/architectures.h"

int main(int argc, char** argv) try {
  using namespace wg;
  WG_REQUIRE(argc == 5, "usage: example_driver PRESET WEIGHTS BATCH OUT");
  const Device device = select_device();
  const auto model = example_preset(argv[1]).build({.device = device});
  nn::load_weights(*model, argv[2]);
  const SafetensorsReader batch(argv[3]);
  const Variable loss =
      model->loss(batch.read("tokens", {}, device), batch.read("targets", {}, device), Reduction::sum);
  loss.backward();
  std::map<std::string, Tensor> results = {{"loss", loss.value()}};
  for (const auto& [name, variable] : model->parameters()) results[name] = variable.grad();
  save_safetensors(argv[4], results);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
