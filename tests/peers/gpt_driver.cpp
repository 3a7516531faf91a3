// Runs a Hugging Face model folder on given tokens through the library, for test_models.py to compare.
//
//   gpt_driver MODEL BATCHES RECIPE STEPS OUT
//
// BATCHES is a safetensors file with int32 "tokens" and "targets" [batches, batch, T]. OUT gets
// results.safetensors, with the first batch's "logits" and each step's "losses" and "norms", and two model
// folders: gradients/, whose weights are the first batch's gradients, and trained/.
#include <iostream>

#include <widegrad/core/safetensors.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/hugging_face.h>
#include <widegrad/optim/adamw.h>
#include <widegrad/optim/optimizer.h>

#include "tests/nn/own_family.h"

namespace wg {
namespace {

void export_values(const nn::ModelSpec& spec, const std::filesystem::path& folder,
                   const std::function<Tensor(const std::string&)>& value_of) {
  const auto holder = spec.build();
  for (const auto& [name, variable] : holder->parameters()) variable.value().copy_from(value_of(name));
  nn::export_hf_model(*holder, spec, folder, {.overwrite = true});
}

void drive(const char* folder, const char* batch_file, const char* recipe, int steps,
           const std::filesystem::path& out) {
  const Device device = select_device();
  const SafetensorsReader batches(batch_file);
  const Tensor tokens = batches.read("tokens", {}, device), targets = batches.read("targets", {}, device);
  const nn::ModelSpec spec = nn::read_hf_spec(folder);
  const auto built = spec.build({.device = device, .initialize = false});
  nn::LanguageModel& model = *built;
  nn::load_hf_weights(model, spec, folder);
  // With a smaller epsilon, the rounding of a gradient near zero decides a whole step of its weight.
  optim::Optimizer optimizer(model.parameters(), optim::adamw({.beta2 = 0.95, .epsilon = 1e-6}),
                             {.recipe = optim::parse_recipe(recipe), .weight_decay = 0.1, .clip = 1});
  const Tensor logits = kernels::cast(model(tokens.select(0, 0)).value(), DType::fp32);

  std::vector<double> losses, norms;
  for (int step = 0; step < steps; ++step) {
    const Variable loss = model.loss(tokens.select(0, step), targets.select(0, step));
    optimizer.backward(loss);
    if (step == 0) {
      export_values(spec, out / "gradients",
                    [&](const std::string& name) { return model.parameter(name).grad(); });
    }
    losses.push_back(loss.item());
    norms.push_back(optimizer.step(1e-3).get().grad_norm);
  }
  export_values(spec, out / "trained",
                [&](const std::string& name) { return optimizer.precise_weight(name); });
  save_safetensors(
      out / "results.safetensors",
      {{"logits", logits}, {"losses", Tensor::from_vector(losses)}, {"norms", Tensor::from_vector(norms)}});
}

}  // namespace
}  // namespace wg

int main(int argc, char** argv) try {
  WG_REQUIRE(argc == 6, "usage: gpt_driver MODEL BATCHES RECIPE STEPS OUT");
  wg::testing::register_gemma();
  wg::drive(argv[1], argv[2], argv[3], std::stoi(argv[4]), argv[5]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
