// The manual's blocks on ops, layers and models.
#include "tests/manual/context.h"

namespace wg::testing {
namespace {

namespace own {

Variable matmul(const Variable& a, const Variable& b) {
  return record("matmul", kernels::matmul(a.value(), b.value()), {a, b},
                [a = a.value(), b = b.value()](const Tensor& dy, Sinks& grad) {
                  if (grad[0]) kernels::matmul_into(grad[0], dy, b.t());
                  if (grad[1]) kernels::matmul_into(grad[1], a.t(), dy);
                });
}

}  // namespace own

TEST(Manual, AnOpWithABackwardLambda) {
  const Variable a = Variable::parameter(Tensor::from_vector<float>({1, 2}, {1, 2}));
  const Variable b = Variable::parameter(Tensor::from_vector<float>({3, 4}, {2, 1}));
  sum(own::matmul(a, b)).backward();
  EXPECT_EQ(a.grad().to_vector(), b.value().to_vector());
  EXPECT_EQ(b.grad().to_vector(), a.value().to_vector());
}

class Doubled : public nn::Linear {
 public:
  explicit Doubled(const nn::Linear& old)
      : Linear(old.weight(), old.bias()), gain_(add_parameter("gain", {}, nn::Init::constant(2))) {}
  Variable forward(const Variable& x) override { return Linear::forward(x) * gain_; }

 private:
  Variable gain_;
};

TEST(Manual, AnotherProjection) {
  nn::Gpt model = small_gpt();
  const data::Batch batch = first_two(alphabet());
  const Variable doubled = model.forward(batch.inputs) * 2;
  nn::replace_linears(model, [](const std::string& name, const nn::Linear& old) {
    return name == "head" ? std::make_unique<Doubled>(old) : nullptr;
  });
  EXPECT_LT(relative_error(model.forward(batch.inputs).value(), doubled.value()), 1e-6);
  EXPECT_NEAR(model.loss(batch.inputs, batch.targets).item(), cross_entropy(doubled, batch.targets).item(),
              1e-5);
}

TEST(Manual, PackedDocuments) {
  nn::Gpt model = small_gpt();
  const auto ids = [](const std::vector<int32_t>& values, int64_t rows) {
    return Tensor::from_vector(values, {rows, std::ssize(values) / rows});
  };
  const data::Batch batch = {
      ids({1, 2, 3, 4}, 1), ids({5, 6, 7, 8}, 1), {{"documents", ids({0, 0, 1, 1}, 1)}}};

  const Variable packed =
      model.loss(batch.inputs, batch.targets, Reduction::sum, Documents(batch.field("documents")));

  EXPECT_NEAR(packed.item(), model.loss(ids({1, 2, 3, 4}, 2), ids({5, 6, 7, 8}, 2), Reduction::sum).item(),
              1e-4);
}

TEST(Manual, AnAudit) {
  nn::Gpt model = small_gpt();
  const data::Batch batch = first_two(alphabet());
  int64_t last = -1;
  const auto loss_of = [&](int64_t micro_batch) {
    last = micro_batch;
    return model.loss(batch.inputs, batch.targets);
  };

  const train::Audit audit = train::audit(model, [&](int64_t micro_batch) { return loss_of(micro_batch); },
                                          {.recipe = optim::parse_recipe("fp8"), .micro_batches = 8});
  for (const train::AuditFinding& finding : audit.findings) fmt::print("{}\n", finding.text);

  EXPECT_EQ(last, 7);
  EXPECT_GT(audit.error, 0x1p-8);  // more than bf16 would leave
  EXPECT_LT(audit.error, 0.25);
  EXPECT_EQ(model.dtype(), DType::fp32);
}

}  // namespace
}  // namespace wg::testing
