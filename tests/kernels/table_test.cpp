#include "tests/kernels/table.h"

#include <cmath>
#include <cstdlib>

#include <widegrad/apps/tools/check/trial.h>
#include <widegrad/kernels/copy.h>

namespace wg::testing {
namespace {

class OpTable : public ::testing::TestWithParam<std::tuple<std::string, Device>> {};

INSTANTIATE_TEST_SUITE_P(
    , OpTable, ::testing::Combine(::testing::ValuesIn(check::families()), ::testing::ValuesIn(devices())),
    [](const auto& test) {
      return std::get<0>(test.param) + (std::get<1>(test.param).is_cuda() ? "_cuda" : "_cpu");
    });

TEST_P(OpTable, FixedCasesMatchFp64) {
  const auto& [family, device] = GetParam();
  expect_cases_pass(check::op_cases(), device, family);
}

// WIDEGRAD_TEST_SEED tries other cases.
TEST_P(OpTable, RandomCasesMatchFp64) {
  const auto& [family, device] = GetParam();
  const char* seed = std::getenv("WIDEGRAD_TEST_SEED");
  expect_cases_pass(check::random_cases(seed != nullptr ? std::stoull(seed) : 1, device.is_cpu() ? 300 : 25),
                    device, family);
}

/// Whether the table accepts a kernel that copies fp32 values into `form` and is then tampered with.
bool accepts_copy(check::Form form, const std::function<void(const check::Operand&)>& tamper) {
  check::Trial trial(Device::cpu(), RandomKey(1));
  const check::Operand x = trial.input({9, 50}, {}), out = trial.output({9, 50}, form);
  kernels::copy_into(out.sink(), x.tensor);
  tamper(out);
  trial.expect("out", out, x.values);
  return trial.outcome().passed();
}

TEST(OpTableItself, CatchesAnExtraRoundingAStrayWriteAndANan) {
  const auto round_through = [](DType dtype) {
    return
        [=](const check::Operand& out) { kernels::copy_into(out.tensor, kernels::cast(out.tensor, dtype)); };
  };
  EXPECT_TRUE(accepts_copy({DType::bf16, check::Layout::ragged, true}, round_through(DType::bf16)));
  EXPECT_FALSE(accepts_copy({DType::fp32}, round_through(DType::fp16)));
  EXPECT_FALSE(accepts_copy({DType::fp16}, round_through(DType::bf16)));
  EXPECT_FALSE(accepts_copy({DType::fp32, check::Layout::ragged}, [](const check::Operand& out) {
    kernels::fill(out.memory.slice(0, 50, 51), 0);
  }));
  EXPECT_FALSE(
      accepts_copy({}, [](const check::Operand& out) { kernels::fill(out.memory.slice(0, 7, 8), NAN); }));
}

}  // namespace
}  // namespace wg::testing
