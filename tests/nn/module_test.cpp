#include <algorithm>

#include <widegrad/autograd/ops.h>
#include <widegrad/core/safetensors.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

/// Uses every way in which a module comes to hold something.
class Assorted : public nn::Layer {
 public:
  explicit Assorted(int64_t width = 4)
      : gate_(add_parameter("gate", {width}, nn::Init::constant(0.5F))),
        shift_(add_parameter("shift", Tensor::full({width}, 2))),
        mask_(add_buffer(Tensor::full({width}, 1))),
        first_(add_module<nn::Linear>("first", width, width)),
        second_(add_module<nn::Linear>("second", first_.weight())),
        dropout_(add_module<nn::Dropout>("dropout", 0.5F)) {}

  Variable forward(const Variable& x) override {
    return dropout_(second_(first_(x)) * gate_ + shift_) * mask_;
  }
  void add_scalar(const std::string& name) { add_parameter(name, {}, nn::Init::constant(0)); }

 private:
  Variable gate_, shift_;
  const Tensor& mask_;
  nn::Linear& first_;
  nn::Linear& second_;
  nn::Dropout& dropout_;
};

WG_DEVICE_SUITE(ModuleOnDevice);

TEST(Module, ListsATiedParameterOnce) {
  const Assorted module;
  std::vector<std::string> names;
  for (const NamedParameter& parameter : module.parameters()) names.push_back(parameter.name);
  EXPECT_EQ(names, (std::vector<std::string>{"gate", "shift", "first.weight", "first.bias"}));
  EXPECT_EQ(module.parameter_count(), 4 + 4 + 16 + 4);
  EXPECT_TRUE(module.parameter("second.weight").is_same(module.parameter("first.weight")));
  EXPECT_TRUE(refuses([&] { module.parameter("third.weight"); }, {"Assorted", "third.weight"}));
}

TEST(Module, RefusesNamesThatClash) {
  Assorted module;
  for (const char* name : {"gate", "first", "first.weight"}) {
    EXPECT_TRUE(refuses([&] { module.add_scalar(name); }, {name, "taken"}));
  }
  module.add_scalar("firstly");
  EXPECT_EQ(module.parameters().size(), 5);
}

TEST(Module, PrintsItsTree) {
  EXPECT_EQ(to_string(Assorted()),
            "Assorted gate=fp32[4] shift=fp32[4]\n"
            "  first: Linear weight=fp32[4, 4] bias=fp32[4]\n"
            "  second: Linear weight=fp32[4, 4]\n"
            "  dropout: Dropout (probability 0.5)\n"
            "28 parameters");
}

TEST(Module, DropoutFollowsTheMode) {
  Assorted module(64);
  const auto zeros = [&] {
    return std::ranges::count(module(Tensor::zeros({1, 64})).value().to_vector(), 0);
  };
  EXPECT_GT(zeros(), 10);
  {
    const nn::EvalScope eval(module);
    EXPECT_EQ(zeros(), 0);
  }
  EXPECT_GT(zeros(), 10);

  module.children().back().module->eval();
  { const nn::EvalScope eval(module); }
  EXPECT_TRUE(module.is_training());
  EXPECT_EQ(zeros(), 0);
}

TEST_P(ModuleOnDevice, WorksAfterBeingMovedAndConverted) {
  auto original = std::make_unique<Assorted>();
  original->eval();
  const Tensor x = random_tensor({3, 4}, DType::bf16, {}, 1);
  const Tensor expected = (*original)(cast(x, DType::fp32)).value();

  Assorted module = std::move(*original);
  original.reset();
  module.to(device());
  module.to(DType::bf16);
  const Variable y = module(x.to(device()));
  EXPECT_LT(relative_error(y.value(), expected), 1e-2);
  sum(y).backward();
  for (const auto& [name, variable] : module.parameters()) {
    EXPECT_EQ(variable.dtype(), DType::bf16) << name;
    EXPECT_EQ(variable.grad().dtype(), DType::fp32) << name;
    EXPECT_EQ(variable.grad().device(), device()) << name;
  }
  module.zero_grad();
  EXPECT_FALSE(module.parameter("first.bias").grad().defined());
}

TEST_P(ModuleOnDevice, BuildingInPlaceEqualsConvertingLater) {
  manual_seed(3);
  Assorted converted;
  converted.to(DType::bf16);
  manual_seed(3);
  const nn::BuildScope scope({.dtype = DType::bf16, .device = device()});
  const Assorted built;
  expect_same_weights(built, converted);
  EXPECT_EQ(built.parameter("shift").device(), device());
}

TEST_P(ModuleOnDevice, SavesAndLoads) {
  const ScratchDir dir;
  Assorted saved, loaded;
  saved.to(device());
  saved.to(DType::bf16);
  loaded.to(device());
  nn::save_weights(saved, dir / "w.safetensors");
  nn::load_weights(loaded, dir / "w.safetensors");
  expect_same_weights(loaded, saved);
  EXPECT_EQ(loaded.parameter("gate").dtype(), DType::fp32);
}

TEST(Module, ARefusedLoadChangesNothing) {
  const ScratchDir dir;
  const auto file = dir / "w.safetensors";
  Assorted plain, longer, wider(8);
  longer.add_scalar("extra");
  const std::vector<float> before = plain.parameter("first.weight").value().to_vector();

  nn::save_weights(longer, file);
  EXPECT_TRUE(refuses([&] { nn::load_weights(plain, file); }, {"w.safetensors", "extra"}));
  EXPECT_TRUE(refuses([&] { nn::load_weights(wider, file); }, {"gate", "[4]", "[8]"}));
  nn::save_weights(Assorted(), file);
  EXPECT_TRUE(refuses([&] { nn::load_weights(longer, file); }, {"w.safetensors", "extra"}));
  save_safetensors(file, {{"gate", Tensor::zeros({4}, DType::int32)}});
  EXPECT_TRUE(refuses([&] { nn::load_weights(plain, file); }, {"gate", "I32"}));
  EXPECT_EQ(plain.parameter("first.weight").value().to_vector(), before);
}

TEST_P(ModuleOnDevice, AResidualEqualsPlainAdds) {
  const nn::BuildScope scope({.device = device()});
  nn::LayerNorm layer(8);
  nn::RmsNorm rms(8);
  const Variable x = Variable::parameter(random_tensor({3, 8}, DType::fp32, device(), 1));
  const Variable weights = random_tensor({3, 8}, DType::fp32, device(), 2);

  Variable plain = x + nn::Gelu()(x) + sin(x);
  plain = plain + layer_norm(plain, layer.weight(), layer.bias());
  plain = plain + rms_norm(plain, rms.weight());
  sum(plain * weights).backward();
  const std::vector<double> expected = x.grad().to_vector<double>();
  x.zero_grad();

  nn::Residual stream(x);
  stream += gelu(x);
  stream += sin(x);
  stream += layer(stream);
  stream += rms(stream);
  sum(stream.value() * weights).backward();
  EXPECT_LT(relative_error(stream.value().value(), plain.value()), 1e-6);
  EXPECT_LT(relative_error(x.grad(), expected), 1e-6);
}

TEST(Module, LayersRefuseBadSettings) {
  EXPECT_TRUE(refuses([] { nn::Linear(0, 4); }, {"Linear", "positive"}));
  EXPECT_TRUE(refuses([] { nn::Embedding(4, -1); }, {"Embedding", "positive"}));
  EXPECT_TRUE(refuses([] { nn::LayerNorm(4, 0); }, {"epsilon"}));
  EXPECT_TRUE(refuses([] { nn::Dropout(1); }, {"dropout", "below 1"}));
  EXPECT_TRUE(refuses([] { Assorted().to(DType::int32); }, {"int32"}));
  EXPECT_TRUE(refuses([] { nn::Residual(Tensor::zeros({2, 4})) += Tensor::zeros({4}); }, {"[2, 4]", "[4]"}));
}

TEST(Module, AChildsOptionsMayBeGivenInBraces) {
  struct Model : nn::Module {
    nn::Linear& plain = add_module<nn::Linear>("a", 4, 4, {.bias = false});
    nn::Linear& named = add_module<nn::Linear>("b", 4, 4, nn::LinearOptions{});
  };
  EXPECT_EQ(Model().parameter_count(), 16 + 20);
}

TEST(Module, EvalScopesMayEndInAnyOrder) {
  Assorted model;
  std::optional<nn::EvalScope> first(std::in_place, model), second(std::in_place, model);
  first.reset();
  EXPECT_FALSE(model.children()[2].module->is_training());
  second.reset();
  EXPECT_TRUE(model.children()[2].module->is_training());
}

/// Has state that is saved and not trained.
struct Tally : nn::Module {
  explicit Tally(int64_t size, DType dtype = DType::int32)
      : counts(add_buffer("counts", Tensor::zeros({size}, dtype))) {
    add_module<Assorted>("inner");
  }
  const Tensor& counts;
};

TEST_P(ModuleOnDevice, NamedBuffersAreSavedAndFollowTheDevice) {
  struct Outer : nn::Module {
    Tally& tally = add_module<Tally>("tally", 2);
  } first, second;
  const ScratchDir dir;
  first.tally.counts.copy_from(Tensor::from_vector<int32_t>({(1 << 24) + 1, 7}));
  first.to(device());
  second.to(device());
  ASSERT_EQ(first.buffers().size(), 1);  // the mask has no name
  EXPECT_EQ(first.buffers()[0].name, "tally.counts");
  nn::save_weights(first, dir / "outer");
  nn::load_weights(second, dir / "outer");
  EXPECT_EQ(second.tally.counts.device(), device());
  EXPECT_EQ(second.tally.counts.to_vector<int32_t>(), (std::vector{(1 << 24) + 1, 7}));

  nn::save_weights(first.tally, dir / "tally");
  Tally longer(3), wider(2, DType::int64);
  EXPECT_TRUE(refuses([&] { nn::load_weights(longer, dir / "tally"); }, {"counts", "[2]", "[3]"}));
  EXPECT_TRUE(refuses([&] { nn::load_weights(wider, dir / "tally"); }, {"counts", "I32", "int64"}));
}

}  // namespace
}  // namespace wg::testing
