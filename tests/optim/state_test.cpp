// Optimizer state on disk: exact resumes, any number of ranks, and files that are wrong.
#include <random>

#include <widegrad/optim/saved_state.h>

#include "tests/optim/fixtures.h"
#include "tests/support/ranks.h"

namespace wg::optim::fixtures {
namespace {

using testing::on_ranks;
using testing::refuses;
using testing::shared_dir;

WG_DEVICE_SUITE(StateOnDisk);

Options resumable(const Recipe& recipe) {
  return {.recipe = recipe, .weight_decay = 0.1, .clip = 1, .seed = 5, .loss_scale_interval = 3};
}

TEST_P(StateOnDisk, EveryRecipeResumesExactlyInANewProcess) {
  const CapturedLog quiet;  // The loss scale grows until fp16 overflows.
  const std::vector<Shape> shapes = {{11, 13}, {7}};
  on_ranks(1, device(), [&](const Ranks& /*ranks*/) {
    for (const auto& [name, recipe] : recipe_presets()) {
      const Parameters parameters = random_parameters(shapes, device());
      Optimizer optimizer(parameters, adamw(), resumable(recipe));
      run_steps(optimizer, parameters, 1, 8);
      optimizer.save(shared_dir() / name);
    }
  });
  for (const auto& [name, recipe] : recipe_presets()) {
    const Parameters parameters = random_parameters(shapes, device(), 2),
                     twin = random_parameters(shapes, device());
    Optimizer resumed(parameters, adamw(), resumable(recipe)), unbroken(twin, adamw(), resumable(recipe));
    resumed.load(shared_dir() / name);
    run_steps(resumed, parameters, 9, 20);
    run_steps(unbroken, twin, 1, 20);
    const StateFile file = resumed.save(shared_dir() / "resumed");
    EXPECT_EQ(file.checksum, file_checksum(shared_dir() / "resumed" / file.name));
    EXPECT_EQ(file.checksum, unbroken.save(shared_dir() / "unbroken").checksum) << name;
    EXPECT_TRUE(state_bits(resumed, parameters) == state_bits(unbroken, twin)) << name;
    const int64_t skipped = SavedState(shared_dir() / "resumed").header().skipped_steps;
    EXPECT_EQ(skipped > 0, recipe.loss_scaling == LossScaling::dynamic);
  }
}

/// Random shapes, a frozen parameter, a name with colons, and a recipe that depend on `trial` alone.
struct Trial {
  Trial(int trial, Device device, uint64_t seed)
      : options{.recipe = recipe_presets()[trial].recipe, .weight_decay = 0.1} {
    std::mt19937 random(trial);
    std::vector<Shape> shapes(2 + random() % 4);
    for (Shape& shape : shapes)
      shape = {static_cast<int64_t>(random() % 7), static_cast<int64_t>(1 + random() % 200)};
    shapes.push_back({5, 101});
    parameters = random_parameters(shapes, device, seed);
    parameters[0].variable.set_requires_grad(false);
    parameters[1].name = "odd:name:7";
  }

  Options options;
  Parameters parameters;
};

TEST_P(StateOnDisk, RandomLayoutsPassThroughTwoThreeAndOneRanks) {
  // Stage n loads what the one before saved, takes step n and saves. A twin on one rank takes every step.
  const auto stage = [](int n, const Ranks& ranks) {
    const CapturedLog quiet;
    for (int trial = 0; trial < std::ssize(recipe_presets()); ++trial) {
      Trial run(trial, device(), n), twin(trial, device(), 1);
      run.options.bucket_elements = 1 + (trial * 331 + n * 577) % 1500;
      Optimizer optimizer(run.parameters, adamw(), run.options, ranks),
          alone(twin.parameters, adamw(), twin.options);
      const auto folder = [&](int number) { return shared_dir() / fmt::format("{}-{}", trial, number); };
      if (n > 1) optimizer.load(folder(n - 1));
      run_steps(alone, twin.parameters, 1, n - 1);
      EXPECT_TRUE(state_bits(optimizer, run.parameters) == state_bits(alone, twin.parameters))
          << "trial " << trial;

      run_steps(optimizer, run.parameters, n, n, ranks->rank());
      optimizer.save(folder(n));
      ranks->barrier("saved");
      run_steps(alone, twin.parameters, n, n);
      const std::map<std::string, Tensor> weights = SavedState(folder(n)).weights();
      EXPECT_EQ(weights.size(), twin.parameters.size());
      for (const auto& [name, variable] : twin.parameters) {
        EXPECT_EQ(weights.at(name).shape(), variable.shape());
        EXPECT_EQ(weights.at(name).to_vector(), alone.precise_weight(name).to_vector()) << name;
      }
      const dist::Layout saved = SavedState(folder(n)).header().layout();
      EXPECT_EQ(state_bytes(saved, optimizer.recipe()).total(), optimizer.state_bytes().total());
    }
  };
  if (!on_ranks(2, device(), [&](const Ranks& ranks) { stage(1, ranks); })) return;
  if (!on_ranks(3, device(), [&](const Ranks& ranks) { stage(2, ranks); })) return;
  stage(3, dist::Communicator::alone(device()));
}

TEST(StateFiles, AnotherModelRecipeOrRuleIsRefusedByName) {
  const testing::ScratchDir folder;
  Optimizer({filled("a", {2, 3}, 1, {}), filled("b", {3}, 1, {})}, adamw()).save(folder.path());
  const auto refused = [&](const Parameters& parameters, const Rule& rule, const char* recipe,
                           const std::vector<std::string>& reasons) {
    Optimizer optimizer(parameters, rule, {.recipe = parse_recipe(recipe)});
    auto result = refuses([&] { optimizer.load(folder.path()); }, reasons);
    EXPECT_EQ(first_of(optimizer.precise_weight("a")), 7);
    return result;
  };
  const NamedParameter a = filled("a", {2, 3}, 7, {}), b = filled("b", {3}, 7, {}),
                       frozen = filled("b", {3}, 7, {});
  frozen.variable.set_requires_grad(false);
  EXPECT_TRUE(refused({a}, adamw(), "bf16-master", {"'b', which the model lacks"}));
  EXPECT_TRUE(
      refused({a, b, filled("c", {1}, 0, {})}, adamw(), "bf16-master", {"lacks the model's parameter 'c'"}));
  EXPECT_TRUE(refused({filled("a", {3, 2}, 7, {}), b}, adamw(), "bf16-master", {"'a'", "[2, 3]", "[3, 2]"}));
  EXPECT_TRUE(refused({a, frozen}, adamw(), "bf16-master", {"'b' was trained"}));
  EXPECT_TRUE(refused({a, b}, adamw(), "bf16-split", {"bf16-master, not bf16-split"}));
  EXPECT_TRUE(refused({a, b}, sgd({.momentum = 0.9}), "bf16-master", {"adamw(m, v), not sgd(velocity)"}));
}

TEST(StateFiles, VersionOneLoadsWholeAndIsSavedAsTheNewest) {
  const testing::ScratchDir folder;
  const auto two = [](float first) { return Tensor::from_vector({first, first + 1}); };
  save_safetensors(folder / state_file_name(0),
                   {{"w:weight:0", two(1)}, {"w:m:0", two(3)}, {"w:v:0", two(5)}},
                   {{"widegrad.rank", "0"},
                    {"widegrad.optimizer", R"({"version":1,"recipe":"fp32","rule":"adamw","moments":["m","v"],
      "ranks":1,"bucket_elements":64,"updates":7,"skipped_steps":2,"skipped_in_row":1,"steps_at_scale":4,
      "loss_scale":1,"parameters":[{"name":"w","shape":[2],"grad_dtype":"fp32","frozen":false}]})"}});
  Optimizer optimizer({filled("w", {2}, 0, {})}, adamw(), {.recipe = parse_recipe("fp32")});
  optimizer.load(folder.path());
  EXPECT_EQ(optimizer.precise_weight("w").to_vector(), two(1).to_vector());
  EXPECT_EQ(optimizer.moment("w", "m").to_vector(), two(3).to_vector());
  EXPECT_EQ(optimizer.moment("w", "v").to_vector(), two(5).to_vector());
  optimizer.save(folder / "again");
  const SavedState again(folder / "again");
  EXPECT_EQ(again.header().updates, 7);
  EXPECT_EQ(again.header().skipped_steps, 2);
  EXPECT_TRUE(SafetensorsReader(folder / "again" / state_file_name(0))
                  .metadata()
                  .at("widegrad.optimizer")
                  .starts_with("{\"version\":2"));
}

TEST(StateFiles, DamageIsRefusedBeforeAnythingIsAllocated) {
  const StateHeader header = {
      .recipe = parse_recipe("fp32"), .rule = "sgd", .parameters = {{"w", {2, 4}}}, .ranks = 2};
  const Tensor half = Tensor::zeros({4});
  using Tensors = std::map<std::string, Tensor>;
  // Opens a folder in which rank 1 has these tensors, and both headers have `from` replaced by `to`.
  const auto open = [&](const Tensors& second, const std::string& from = "", const std::string& to = "") {
    return [=] {
      const testing::ScratchDir folder;
      std::string json = to_json(header);
      json.replace(json.find(from), from.size(), to);
      for (const int rank : {0, 1}) {
        save_safetensors(folder / state_file_name(rank), rank == 0 ? Tensors{{"w:weight:0", half}} : second,
                         {{"widegrad.optimizer", json}, {"widegrad.rank", std::to_string(rank)}});
      }
      SavedState(folder.path()).weights();
    };
  };
  const Tensors good = {{"w:weight:4", half}};
  EXPECT_NO_THROW(open(good)());
  EXPECT_TRUE(refuses(open({}), {"'w' has 4 elements"}));
  EXPECT_TRUE(refuses(open({{"w:weight:3", half}}), {"gap or an overlap"}));
  EXPECT_TRUE(refuses(open({{"w:weight:9223372036854775807", half}}), {"gap or an overlap"}));
  EXPECT_TRUE(refuses(open({{"w:weight:0", half}}), {"another rank's file"}));
  EXPECT_TRUE(refuses(open({{"w:weight:4", Tensor::zeros({4}, DType::bf16)}}), {"not stored as fp32"}));
  EXPECT_TRUE(refuses(open({{"w:weight:4", half}, {"w:m:0", half}}), {"does not describe"}));
  for (const char* key :
       {"w", ":4", "w:weight:-4", "w:weight:4x", "w:weight:", "w:weight:99999999999999999999"}) {
    EXPECT_TRUE(refuses(open({{key, half}}), {"PARAMETER:KIND:OFFSET"}));
  }
  EXPECT_TRUE(refuses(open(good, "[2,4]", "[2000000,4000000]"), {"has 8 elements"}));
  EXPECT_TRUE(refuses(open(good, "[2,4]", "[4000000000,4000000000]"), {"parameters"}));
  EXPECT_TRUE(refuses(open(good, "[2,4]", "[-2,-4]"), {"shape"}));
  EXPECT_TRUE(refuses(open(good, "\"version\":2", "\"version\":3"), {"newer Widegrad"}));
  EXPECT_TRUE(refuses(open(good, "\"recipe\":\"fp32", "\"recipe\":\"fp4"), {"rank-00000", "fp4"}));
  EXPECT_TRUE(refuses(open(good, "\"ranks\":2", "\"ranks\":2000000000"), {"rank-00002"}));
  EXPECT_TRUE(refuses(open(good, "\"loss_scale\":1", "\"loss_scale\":0"), {"loss_scale"}));
  EXPECT_TRUE(refuses(open(good, "\"updates\":0", "\"updates\":-1"), {"updates"}));
  EXPECT_TRUE(refuses(open(good, "\"moments\":[]", "\"moments\":[\"m\"]"), {"the m of 'w' is missing"}));
  EXPECT_TRUE(refuses(open(good, "{", "["), {"rank-00000"}));

  const testing::ScratchDir folder;
  const auto reopen = [&] { SavedState{folder.path()}; };
  EXPECT_TRUE(refuses(reopen, {"rank-00000.safetensors"}));
  save_safetensors(folder / state_file_name(0), good);
  EXPECT_TRUE(refuses(reopen, {"not optimizer state"}));
  write_state_file(folder.path(), header, 0, {{"w", "weight", 0, half}});
  std::filesystem::copy_file(folder / state_file_name(0), folder / state_file_name(1));
  EXPECT_TRUE(refuses(reopen, {"rank-00001", "state of rank 0"}));
  StateHeader later = header;
  later.updates = 1;
  write_state_file(folder.path(), later, 1, {{"w", "weight", 4, half}});
  EXPECT_TRUE(refuses(reopen, {"another run or step"}));
}

}  // namespace
}  // namespace wg::optim::fixtures
