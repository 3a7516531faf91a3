#include <widegrad/apps/tools/audit/audit.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/nn/lora.h>
#include <widegrad/optim/adamw.h>
#include <widegrad/optim/optimizer.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

using FindingKind = train::AuditFinding::Kind;
using Findings = std::map<FindingKind, std::vector<std::string>>;

WG_DEVICE_SUITE(Auditing);

Findings findings_of(const train::Audit& audit) {
  Findings found;
  for (const train::AuditFinding& finding : audit.findings) found[finding.kind] = finding.parameters;
  return found;
}

train::Audit audit_of(nn::Gpt& model, const char* recipe) {
  const auto loss = [&](int64_t index) {
    return model.loss(random_tokens({2, 8}, model.device(), index), random_tokens({2, 8}, model.device(), 9));
  };
  return train::audit(model, loss,
                      {.recipe = optim::parse_recipe(recipe), .micro_batches = 2, .loss_weight = 0.5});
}

/// One weight, whose gradient is the input.
struct AuditedWeight : nn::Module {
  AuditedWeight(const std::vector<float>& weights, const std::vector<float>& gradient)
      : w(add_parameter("w", Tensor::from_vector(weights))),
        input(Tensor::from_vector(gradient).unsqueeze(0)) {}

  train::Audit audit(const char* recipe, int64_t micro_batches = 1, double lr = 0.01) {
    return train::audit(*this, [&](int64_t) { return sum(Variable(input) * cast(w, DType::fp32)); },
                        {.recipe = optim::parse_recipe(recipe), .micro_batches = micro_batches, .lr = lr});
  }

  Variable w;
  Tensor input;
};

TEST(Audit, MeasuresWhatCanBeWorkedOutByHand) {
  // A bf16 sum of ones stops at 256.
  AuditedWeight ones({1, 1}, {1, 1});
  EXPECT_EQ(ones.audit("bf16-master", 512).parameters[0].error, 0);
  const train::ParameterAudit stalled = ones.audit("bf16-grads", 512).parameters[0];
  EXPECT_EQ(stalled.grad_dtype, DType::bf16);
  EXPECT_EQ(stalled.error, 0.5);
  EXPECT_NEAR(stalled.cosine, 1, 1e-12);

  // fp16 holds 3 at a scale of 16,384, and 1e-13 at none. A zero gradient counts nowhere.
  const train::Audit scaled =
      AuditedWeight({1, 1, 1, 1, 1}, {3, 0.25F, 0.25F, 1e-13F, 0}).audit("fp16-master");
  EXPECT_EQ(scaled.loss_scale, 16384);
  EXPECT_EQ(scaled.parameters[0].overflow, 0.25);
  EXPECT_EQ(scaled.parameters[0].underflow, 0.25);
  EXPECT_EQ(findings_of(scaled), (Findings{{FindingKind::overflow, {"w"}}, {FindingKind::underflow, {"w"}}}));

  // bf16 values are 0.125 apart at 17, and far closer at 0.01.
  AuditedWeight mixed({17, 0.01F, 0.01F, 0.01F}, {1, 1, -1, 1});
  const train::Audit kept = mixed.audit("bf16-master"), lost = mixed.audit("bf16-nomaster");
  EXPECT_EQ(kept.parameters[0].lost_updates, 0);
  EXPECT_EQ(kept.parameters[0].lost_without_master, 0.25);
  EXPECT_EQ(lost.parameters[0].lost_updates, 0.25);
  EXPECT_EQ(findings_of(lost), (Findings{{FindingKind::lost_updates, {"w"}}}));
}

TEST_P(Auditing, FindsAParameterThatPassesForABatchAndAForcedDtype) {
  struct Model : nn::Module {
    Variable planted = add_parameter("planted", {2, 1, 8}, {0, 1}),
             mixer = add_parameter("mixer", {8, 8}, {0, 1}), summed = add_parameter("summed", {8}, {0, 0.1F});
    Variable widened = add_parameter("widened", {8}, {0, 0.1F}),
             forced = add_parameter("forced", {8}, {1, 0.1F});
    Variable masked = add_parameter("masked", {8}, {1, 0.1F});
  } model;
  model.to(device());
  model.forced.set_grad_dtype(DType::bf16);
  const auto loss = [&](int64_t /*index*/) {
    const DType dtype = model.planted.dtype();
    Variable x = Variable(random_tensor({5, 8}, dtype, device(), 1)) * model.forced;
    x = x * linear(model.planted, model.mixer);
    x = x * (1 + model.summed);
    x = x * (model.masked * Variable(Tensor::full({8}, 1, dtype, device())));
    x = x * (1 + cast(model.widened, DType::fp32));
    return sum(x * x);
  };
  const train::Audit audit = train::audit(model, loss);
  ASSERT_EQ(audit.findings.size(), 2);
  EXPECT_EQ(audit.findings[0].parameters, (std::vector<std::string>{"planted", "mixer"}));
  EXPECT_NE(audit.findings[0].text.find("bf16 at the op 'linear'"), std::string::npos);
  EXPECT_EQ(audit.findings[1].kind, FindingKind::narrow_gradient);
  EXPECT_EQ(audit.findings[1].parameters, std::vector<std::string>{"forced"});
  const std::vector<PathStep>& steps = audit.parameters[0].path.steps;
  EXPECT_EQ(steps.front(), (PathStep{"linear", DType::bf16, true}));
  EXPECT_EQ(steps[1], (PathStep{"multiply", DType::bf16, false}));
  EXPECT_EQ(steps.back().op, "sum");
  EXPECT_EQ(model.forced.grad_dtype(), DType::bf16);
}

TEST(Audit, KeepsTheEndsOfALongWayAndCountsTheRest) {
  const Variable weight = Variable::parameter(Tensor::full({2}, 1));
  Variable x = weight;
  for (int i = 0; i < 100; ++i) x = x * x;
  const GradientPath path = gradient_paths(sum(relu(x)), {weight}).at(0);
  ASSERT_LT(path.steps.size(), 50);
  EXPECT_EQ(std::ssize(path.steps) + path.left_out, 102);
  EXPECT_EQ(path.steps.end()[-2].op, "relu");
  EXPECT_EQ(path.steps.back().op, "sum");
}

TEST(Audit, FlagsNothingInTheStandardModelsAndLeavesThemAsTheyWere) {
  for (const nn::GptConfig& config : tiny_families()) {
    nn::Gpt model = random_gpt(config, {.dropout = 0.2F});
    const train::Audit audit = audit_of(model, "bf16-master");
    EXPECT_EQ(findings_of(audit), Findings{});
    EXPECT_GT(audit.error, 1e-3);
    EXPECT_LT(audit.error, 0.05);
    EXPECT_GT(audit_of(model, "fp8").error, 2 * audit.error);
    EXPECT_EQ(audit_of(model, "fp32").error, 0);
    audit_of(model, "bf16-pure");
    expect_same_weights(model, random_gpt(config));
    for (const auto& [name, variable] : model.parameters())
      EXPECT_TRUE(variable.grad_dtype() == DType::fp32 && !variable.has_own_grad_dtype() &&
                  !variable.grad().defined());
  }
  nn::Gpt adapted = random_gpt(tiny_llama());
  EXPECT_EQ(findings_of(audit_of(adapted, "fp8")).at(FindingKind::not_in_fp8).size(),
            2);  // each down takes 24
  nn::add_lora(adapted, {.rank = 2});
  EXPECT_EQ(findings_of(audit_of(adapted, "bf16-master")).at(FindingKind::no_gradient).size(),
            2 * 7);  // B is zero
  randomize(adapted);
  const train::Audit audit = audit_of(adapted, "bf16-master");
  EXPECT_EQ(findings_of(audit), Findings{});
  EXPECT_EQ(audit.parameters.size(), 2 * 7 * 2);
}

TEST(Audit, SaysWhatItCannotSeeOrDo) {
  nn::Gpt model = random_gpt(tiny_gpt2(), {.recompute = true});
  EXPECT_TRUE(findings_of(audit_of(model, "bf16-master")).contains(FindingKind::unseen_ops));
  EXPECT_TRUE(refuses([&] { train::audit(model, [](int64_t) { return Variable(); }); }, {"one number"}));
  expect_same_weights(model, random_gpt(tiny_gpt2()));
  model.eval();
  EXPECT_TRUE(refuses([&] { audit_of(model, "fp8"); }, {"only while it is training"}));
  const optim::Optimizer optimizer(model.parameters(), optim::adamw());
  EXPECT_TRUE(refuses([&] { audit_of(model, "fp32"); }, {"an optimizer owns"}));
}

}  // namespace
}  // namespace wg::testing
