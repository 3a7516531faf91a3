// verify() passes what is sound, and finds a planted fault of each kind.
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/record.h>
#include <widegrad/nn/auxiliary_loss.h>
#include <widegrad/nn/verify.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

using nn::Claim;

/// A mixer that claims everything, and does what a test says.
struct Planted : nn::AttentionLayer {
  using Forward = std::function<Variable(Planted&, const Variable&, const nn::AttentionContext&)>;
  using Module::add_to;

  explicit Planted(Forward function) : run(std::move(function)) {}
  Variable forward(const Variable& x, const nn::AttentionContext& context) override {
    return run(*this, x, context);
  }
  void after_step() override { kernels::copy_into(level, total); }
  bool supports_cache() const override { return true; }
  bool supports_documents() const override { return true; }

  Forward run;
  nn::Linear& inner = add_module<nn::Linear>("inner", 16, 16, {.bias = false});
  const Tensor &level = add_buffer("level", Tensor::zeros({})), &total = add_step_sum({});
  Variable kept;
  int calls = 0;
};

nn::Verification verify_planted(const Planted::Forward& forward, const nn::VerifyOptions& options) {
  const auto make = [&](const nn::GptConfig& /*config*/, int64_t block) {
    return block == 1 ? std::make_unique<Planted>(forward) : nullptr;
  };
  return nn::verify(
      [&] { return std::make_unique<nn::Gpt>(tiny_gpt2(), nn::GptOptions{.make_attention = make}); },
      options);
}

void expect_fault(Claim claim, const std::string& layer, const char* fix, const Planted::Forward& forward,
                  Device device = {}) {
  const nn::Verification result = verify_planted(forward, {.device = device, .claims = {claim}});
  ASSERT_EQ(result.checks.size(), 1);
  EXPECT_FALSE(result) << fix;
  EXPECT_EQ(result.checks[0].layer, layer) << to_string(result);
  for (const std::string& fragment : {"'" + layer + "'", std::string(fix)})
    EXPECT_NE(to_string(result).find(fragment), std::string::npos) << to_string(result);
}

void expect_all_pass(const nn::Verification& result) {
  EXPECT_EQ(
      std::ranges::count(result.checks, nn::Verification::Status::passed, &nn::Verification::Check::status),
      7)
      << to_string(result);
}

using Context = const nn::AttentionContext&;

TEST(Verify, PassesEachFamilyAndASoundLayer) {
  for (const nn::GptConfig& config : tiny_families()) expect_all_pass(nn::verify(config));
  expect_all_pass(verify_planted(
      [](Planted& self, const Variable& x, Context) {
        self.add_to(self.total, sum(x * x));
        nn::add_auxiliary_loss(sum(x * x));
        return linear(x, self.inner.weight());
      },
      {}));
}

TEST(Verify, SaysWhatItCannotCheck) {
  for (const Planted::Forward& forward :
       std::vector<Planted::Forward>{[](Planted&, const Variable&x, Context) {
                                       return reshape(reshape(x, {-1, 64, 16}), x.shape());
                                     },
                                     [](Planted&, const Variable&x, Context) { return log(x); }}) {
    const nn::Verification result = verify_planted(forward, {.claims = {Claim::documents}});
    EXPECT_EQ(result.checks.at(0).status, nn::Verification::Status::unchecked) << to_string(result);
  }
}

TEST(Verify, LeavesTheRandomSequenceAlone) {
  manual_seed(1);
  const std::vector<float> expected = randn({2}).to_vector();
  manual_seed(1);
  nn::verify(tiny_gpt2(), {.claims = {Claim::adapter}});
  EXPECT_EQ(randn({2}).to_vector(), expected);
}

WG_DEVICE_SUITE(VerifyFinds);

TEST_P(VerifyFinds, DocumentsThatLeak) {
  expect_fault(
      Claim::documents, "blocks.1", "supports_documents()",
      [](Planted& self, const Variable& x, Context) { return cumsum(self.inner(x), 1); }, device());
}

TEST(VerifyFindsA, CacheThatIsIgnoredOrCannotBeCut) {
  expect_fault(Claim::cache, "blocks.1", "supports_cache()",
               [](Planted& self, const Variable& x, Context) { return cumsum(self.inner(x), 1); });
  expect_fault(Claim::cache, "blocks.1", "cut back", [](Planted& self, const Variable& x, Context context) {
    Variable sums = cumsum(self.inner(x), 1);
    if (context.start > 0) sums = sums + self.kept;
    self.kept = slice(sums, 1, x.size(1) - 1, x.size(1));
    return sums;
  });
}

TEST(VerifyFindsA, WeightThatBypassesTheAdapter) {
  expect_fault(Claim::cache, "blocks.1", "With an adapter",
               [](Planted& self, const Variable& x, Context context) {
                 return context.cache != nullptr ? linear(x, self.inner.base_weight()) : self.inner(x);
               });
  expect_fault(Claim::adapter, "blocks.1", "weight() anew", [](Planted& self, const Variable& x, Context) {
    return linear(x, self.parameter("inner.weight"));
  });
}

TEST(VerifyFindsA, BlockThatDiffersWhenItIsRecomputed) {
  expect_fault(Claim::recompute, "blocks.1", "keep no count",
               [](Planted& self, const Variable& x, Context) { return self.inner(x) * float(++self.calls); });
}

TEST(VerifyFindsA, ResultThatDependsOnTheMicroBatch) {
  expect_fault(Claim::micro_batch, "blocks.1", "no row of a batch",
               [](Planted& self, const Variable& x, Context) { return self.inner(x - mean(x, 0, true)); });
  expect_fault(Claim::micro_batch, "blocks.1.attention.inner.weight", "a sum over tokens",
               [](Planted& self, const Variable& x, Context) {
                 nn::add_auxiliary_loss(mean(pow(self.inner(x), 2)));
                 return x;
               });
  expect_fault(Claim::micro_batch, "blocks.1.attention.level", "after_step()",
               [](Planted& self, const Variable& x, Context) {
                 if (self.is_training()) kernels::copy_into({self.level, true}, sum(x).value());
                 return self.inner(self.is_training() ? dropout(x, 0.5F) : x);
               });
  expect_fault(Claim::micro_batch, "blocks.1.attention.level", "sums over tokens",
               [](Planted& self, const Variable& x, Context) {
                 self.add_to(self.total, mean(x * x));
                 return self.inner(x);
               });
}

TEST(VerifyFindsA, ParameterWithNoGradient) {
  expect_fault(
      Claim::gradients, "blocks.1.attention.inner.weight", "detach()",
      [](Planted& self, const Variable& x, Context) { return linear(x, self.inner.weight().detach()); });
}

TEST(VerifyFindsA, GradientThatIsNarrowed) {
  expect_fault(Claim::width, "blocks.1.attention.inner.weight", "straight to its sink",
               [](Planted& self, const Variable& x, Context) {
                 const Variable weight = self.inner.weight();
                 return linear(x, record("copy", kernels::clone(weight.value()), {weight},
                                         [](const Tensor& dy, Sinks& grad) {
                                           kernels::copy_into(grad[0], kernels::cast(dy, DType::bf16));
                                         }));
               });
  const auto narrow = [] {
    auto model = std::make_unique<nn::Gpt>(tiny_gpt2());
    model->parameter("final_norm.weight").set_grad_dtype(DType::bf16);
    return model;
  };
  EXPECT_EQ(nn::verify(narrow, {.claims = {Claim::width}}).checks.at(0).layer, "final_norm.weight");
}

}  // namespace
}  // namespace wg::testing
