// What needs no device: recipes, schedules, layouts, and the bits of a split master.
#include <map>
#include <random>

#include <widegrad/optim/schedule.h>

#include "tests/optim/fixtures.h"

namespace wg::optim::fixtures {
namespace {

using testing::refuses;

TEST(Recipe, PresetsTakeTheDocumentedBytes) {
  const std::map<std::string_view, std::pair<int, double>> replicated_and_sharded = {
      {"fp32", {8, 8}},        {"bf16-master", {6, 12}},  {"bf16-split", {6, 10}},
      {"bf16-grads", {4, 12}}, {"bf16-nomaster", {6, 8}}, {"bf16-stochastic", {6, 8}},
      {"bf16-kahan", {4, 6}},  {"bf16-pure", {4, 4}},     {"fp16-master", {4, 12}},
      {"fp8", {6, 12}},        {"bf16-wide", {6, 12}},    {"bf16-lean", {6, 3.125}}};
  ASSERT_EQ(recipe_presets().size(), replicated_and_sharded.size());
  for (const auto& [name, bytes] : replicated_and_sharded) {
    const Recipe recipe = parse_recipe(name);
    EXPECT_EQ(to_string(recipe), name);
    for (const int d : {1, 4})
      EXPECT_EQ(bytes_per_parameter(recipe, d), bytes.first + 1.0 * bytes.second / d) << name;
  }
  EXPECT_EQ(to_string(Recipe{}), "bf16-master");
}

TEST(Recipe, FieldsCombineAndReadBack) {
  const Recipe recipe = parse_recipe("bf16-grads,master=none");
  EXPECT_EQ(recipe, (Recipe{.grad_dtype = DType::bf16, .master = Master::none}));
  EXPECT_EQ(to_string(recipe),
            "params=bf16,grads=bf16,master=none,rounding=nearest,moments=fp32,loss-scaling=none");
  EXPECT_EQ(parse_recipe(to_string(recipe)), recipe);
  EXPECT_EQ(parse_recipe("master=none,rounding=stochastic"), parse_recipe("bf16-stochastic"));
}

TEST(Recipe, RefusesNonsenseWithTheReason) {
  const std::map<std::string, std::string> reasons = {{"fp32,master=fp32", "their own master"},
                                                      {"fp16-master,master=split", "needs bf16 weights"},
                                                      {"rounding=stochastic", "only add noise"},
                                                      {"fp32,rounding=stochastic", "needs bf16 weights"},
                                                      {"moments=fp16", "underflow"},
                                                      {"grads=fp16", "loss-scaling to dynamic"},
                                                      {"params=int32", "must be fp32, bf16 or fp16"},
                                                      {"bf17", "bf16-master"},
                                                      {"", "unknown precision recipe"},
                                                      {"fp32,", "FIELD=VALUE"},
                                                      {"master=wide", "none, fp32, split, kahan"},
                                                      {"colour=red", "unknown recipe field"}};
  for (const auto& entry : reasons) EXPECT_TRUE(refuses([&] { parse_recipe(entry.first); }, {entry.second}));
}

TEST(Schedule, WarmsUpAndThenFollowsItsKind) {
  Schedule schedule = {.lr = 2, .steps = 110, .warmup = 10};
  const auto expect = [&](const std::map<int64_t, double>& rates) {
    for (const auto& [step, rate] : rates) EXPECT_NEAR(schedule(step), rate, 1e-7) << "step " << step;
  };
  expect({{1, 0.2}, {10, 2}, {35, 1.7363961}, {60, 1.1}, {110, 0.2}, {500, 0.2}});
  schedule.kind = parse_schedule_kind("constant");
  expect({{5, 1}, {11, 2}, {110, 2}});
  schedule.kind = parse_schedule_kind("wsd");
  expect({{5, 1}, {88, 2}, {99, 1.1}, {110, 0.2}});
  schedule.steps = 4;
  expect({{4, 0.8}, {11, 0.2}});
  EXPECT_TRUE(refuses([&] { schedule(0); }, {"from 1"}));
  EXPECT_TRUE(refuses([] { Schedule{.lr = NAN, .steps = 1}(1); }, {"lr"}));
  EXPECT_TRUE(refuses([] { Schedule{}(1); }, {"steps"}));
  EXPECT_TRUE(refuses([] { parse_schedule_kind("linear"); }, {"linear", "wsd"}));
}

TEST(Layout, EveryElementHasOneAlignedOwner) {
  std::mt19937 random(3);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<dist::ParameterSpec> specs(1 + below(12));
    for (auto& spec : specs)
      spec = {"", {below(4), below(300)}, below(3) == 0 ? DType::bf16 : DType::fp32, below(5) == 0};
    const dist::Layout layout(specs, 1 + below(7), 1 + below(2000));
    for (size_t b = 0; b < layout.buckets.size(); ++b) {
      const dist::Bucket& bucket = layout.buckets[b];
      ASSERT_EQ(bucket.elements % (layout.ranks * 128), 0);
      ASSERT_TRUE(b == 0 || bucket.parameters.back() < layout.buckets[b - 1].parameters.back());
      int64_t end = 0;
      for (const size_t p : bucket.parameters) {
        const dist::Slot& slot = layout.slots[p];
        ASSERT_TRUE(slot.bucket == b && slot.offset >= end && slot.offset % 128 == 0);
        ASSERT_TRUE(specs[p].frozen == bucket.frozen &&
                    (bucket.frozen || specs[p].grad_dtype == bucket.grad_dtype));
        int64_t covered = 0;
        for (const int rank : layout.owners(p)) {
          const dist::Piece piece = layout.piece(p, rank);
          ASSERT_EQ(piece.first, covered);
          ASSERT_EQ(rank * layout.shard_elements(b) + piece.offset, slot.offset + covered);
          ASSERT_LE(piece.offset + piece.count, layout.shard_elements(b));
          covered += piece.count;
        }
        ASSERT_EQ(covered, specs[p].shape.numel());
        end = slot.offset + covered;
      }
    }
  }
}

TEST(Layout, PlansAModelBeyondThirtyTwoBitsWithoutAllocating) {
  const dist::Layout layout({{"big", {1 << 20, 1 << 14}}}, 8);
  EXPECT_EQ(layout.piece(0, 7).first, int64_t{7} << 31);
  EXPECT_EQ(state_bytes(layout, {}).total(), (int64_t{1} << 34) * 15 / 2);
  const std::vector<dist::ParameterSpec> too_many(1000, {"huge", {1 << 24, 1 << 24}});
  EXPECT_TRUE(refuses([&] { dist::Layout(too_many, 1); }, {"huge", "2^56"}));
}

TEST(SplitMaster, HoldsEveryFp32AndRoundsToTheNearestBf16) {
  for (uint32_t high = 0; high < 0x10000; ++high) {
    for (const uint32_t low : {0U, 1U, 0x7fffU, 0x8000U, 0x8001U, 0xffffU}) {
      const float value = float_from_bits(high << 16 | low), weight = kernels::split_high(value);
      const float joined = kernels::join_split(weight, kernels::split_low(value));
      if (std::isnan(value)) {
        ASSERT_TRUE(std::isnan(weight) && std::isnan(joined)) << high;
        continue;
      }
      ASSERT_EQ(float_to_bits(joined), float_to_bits(value));
      ASSERT_EQ(float_to_bits(weight), (low == 0x8000U ? high + 1 : BFloat16(value).bits) << 16);
    }
  }
}

}  // namespace
}  // namespace wg::optim::fixtures
