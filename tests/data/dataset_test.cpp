#include <algorithm>
#include <numeric>

#include <widegrad/apps/data/order.h>
#include <widegrad/apps/data/prefetch.h>
#include <widegrad/kernels/softmax.h>

#include "tests/support/testing.h"

namespace wg::testing {
namespace {

using data::EpochOrder;

/// Example i is the matrix [[i, i]] with the scalar target -i. Example 77 cannot be read.
class NumberedExamples : public data::Dataset {
 public:
  int64_t size() const override { return 100; }
  data::ExampleLayout layout() const override { return {{1, 2}, DType::fp32, {}, DType::int64}; }
  void read(int64_t index, const Tensor& input, const Tensor& target) const override {
    WG_REQUIRE(index != 77, "example 77 is damaged");
    std::fill_n(input.mutable_data<float>(), 2, index);
    *target.mutable_data<int64_t>() = -index;
  }
};

TEST(EpochOrder, EachEpochVisitsEveryExampleOnce) {
  for (const int64_t size : {1, 2, 3, 63, 64, 65, 1000, 4097}) {
    std::vector<int64_t> all(size);
    std::iota(all.begin(), all.end(), 0);
    for (const int64_t epoch : {0, 1, 1'000'000}) {
      std::vector<int64_t> seen = EpochOrder(size, 5).indices(epoch * size, size);
      std::ranges::sort(seen);
      EXPECT_EQ(seen, all);
    }
  }
  EXPECT_TRUE(refuses([] { EpochOrder(0, 0); }, {"no examples"}));
}

TEST(EpochOrder, IsAFairShuffleThatChangesWithTheSeedAndEpoch) {
  EXPECT_NE(EpochOrder(100, 1).indices(0, 100), EpochOrder(100, 2).indices(0, 100));
  // Each of the 24 orders of four examples is expected 200 times, with a deviation of 14.
  std::map<std::vector<int64_t>, int> counts;
  for (int epoch = 0; epoch < 4800; ++epoch) ++counts[EpochOrder(4, 0).indices(4 * epoch, 4)];
  EXPECT_EQ(counts.size(), 24);
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 200, 60);

  constexpr int64_t kHuge = 10'000'000'000;
  int tenths[10] = {};
  for (const int64_t index : EpochOrder(kHuge, 0).indices(0, 2000)) ++tenths[index / (kHuge / 10)];
  for (const int count : tenths) EXPECT_NEAR(count, 200, 60);
}

// Stored runs hold the fingerprints of data without fields.
TEST(Dataset, TheDefaultFingerprintNeverChanges) {
  const Tensor text = Tensor::from_vector<uint8_t>({'a', 'b', 'c'}, {1, 3});
  const data::Fingerprint expected = {
      {"examples", "1"}, {"input", "uint8[2]"}, {"target", "uint8[1]"}, {"checksum", "78af5f94892f3950"}};
  EXPECT_EQ(data::TensorDataset(text.slice(1, 0, 2), text.slice(1, 2, 3)).fingerprint(), expected);
}

// A saved run resumes at a position in this stream, so every release has to give the same one.
TEST(EpochOrder, NeverChanges) {
  EXPECT_EQ(EpochOrder(1000, 42).indices(997, 6), (std::vector<int64_t>{38, 389, 609, 35, 928, 253}));
}

TEST(Dataset, StacksExamplesOfAnyShape) {
  const NumberedExamples examples;
  const std::vector<int64_t> indices = {3, 9};
  const data::Batch batch = read_batch(examples, indices);
  EXPECT_EQ(batch.inputs.shape(), (Shape{2, 1, 2}));
  EXPECT_EQ(batch.inputs.to_vector(), (std::vector<float>{3, 3, 9, 9}));
  EXPECT_EQ(batch.targets.to_vector(), (std::vector<float>{-3, -9}));
  EXPECT_EQ(count_targets(examples, indices), 2);
  EXPECT_TRUE(refuses([&] { read_batch(examples, std::vector<int64_t>{100}); }, {"example 100", "of 100"}));
}

TEST(Dataset, TensorsCountTheirTargetsAndNameWhatChanged) {
  const auto make = [](int32_t last) {
    return data::TensorDataset(Tensor::from_vector<float>({1, 2}),
                               Tensor::from_vector<int32_t>({5, kernels::kIgnoreTarget, 7, last}, {2, 2}));
  };
  EXPECT_EQ(make(8).target_count(0), 1);
  EXPECT_EQ(make(8).target_count(1), 2);
  EXPECT_EQ(read_batch(make(8), std::vector<int64_t>{1}).targets.to_vector(), (std::vector<float>{7, 8}));
  EXPECT_EQ(data::difference(make(8).fingerprint(), make(8).fingerprint()), "");
  EXPECT_TRUE(data::difference(make(8).fingerprint(), make(9).fingerprint()).starts_with("checksum was "));
  EXPECT_EQ(data::difference({{"a", "1"}, {"b", "2"}}, {{"b", "3"}}),
            "a was 1 and is now absent; b was 2 and is now 3");
  EXPECT_TRUE(
      refuses([] { data::TensorDataset(Tensor::zeros({2}), Tensor::zeros({3})); }, {"one row per example"}));
}

data::TensorDataset with_fields(float last_weight) {
  const Tensor numbers = Tensor::from_vector<float>({0, 1, 2});
  return {numbers,
          numbers,
          {{"documents", Tensor::from_vector<int32_t>({0, 0, 1, 2, 3, 4}, {3, 2})},
           {"weights", Tensor::from_vector<float>({5, 6, last_weight})}}};
}

TEST(Dataset, FieldsFollowTheirExamples) {
  const data::Batch batch = read_batch(with_fields(7), std::vector<int64_t>{2, 0, 1});
  EXPECT_EQ(batch.field("weights").to_vector(), (std::vector<float>{7, 5, 6}));
  EXPECT_EQ(batch.slice(1, 3).field("documents").to_vector<int32_t>(), (std::vector<int32_t>{0, 0, 1, 2}));
  EXPECT_TRUE(refuses([&] { batch.field("positions"); }, {"'positions'", "documents, weights"}));
  EXPECT_TRUE(refuses([&] { data::Batch{batch.inputs, batch.targets}.field("weights"); }, {"layout()"}));
  EXPECT_NE(with_fields(7).fingerprint(), with_fields(8).fingerprint());
  EXPECT_EQ(with_fields(7).fingerprint().at("field.documents"), "int32[2]");
  EXPECT_TRUE(refuses(
      [&] {
        data::TensorDataset(batch.inputs, batch.targets, {{"short", Tensor::zeros({2})}});
      },
      {"'short'", "3 rows"}));
}

TEST(Dataset, AFieldThatIsDeclaredHasToBeFilled) {
  struct Forgetful : NumberedExamples {
    data::ExampleLayout layout() const override {
      data::ExampleLayout all = NumberedExamples::layout();
      all.fields["weights"] = {};
      return all;
    }
  };
  EXPECT_TRUE(
      refuses([] { read_batch(Forgetful(), std::vector<int64_t>{0}); }, {"weights", "read_fields()"}));
}

WG_DEVICE_SUITE(Prefetch);

TEST_P(Prefetch, GivesThePlannedBatchesInOrder) {
  const NumberedExamples examples;
  const auto plan = [](int64_t number) { return std::vector<int64_t>(number % 4, number); };
  data::Prefetcher prefetcher(examples, device(), 3, 50, plan);
  // Copies on the device let the host run ahead, as it does in training.
  std::vector<Tensor> kept;
  for (int number = 0; number < 50; ++number) {
    const data::Batch batch = prefetcher.next();
    EXPECT_EQ(batch.inputs.device(), device());
    kept.emplace_back(Tensor::empty_like(batch.inputs)).copy_from(batch.inputs);
  }
  for (int number = 0; number < 50; ++number) {
    EXPECT_EQ(kept[number].to_vector(), std::vector<float>(number % 4 * 2, number));
  }
  EXPECT_TRUE(refuses([&] { prefetcher.next(); }, {"all 50 batches"}));
}

TEST_P(Prefetch, AFailureArrivesWithItsOwnBatchAndAnEarlyEndDoesNotHang) {
  const NumberedExamples examples;
  const auto plan = [](int64_t number) { return std::vector<int64_t>{75 + number}; };
  data::Prefetcher prefetcher(examples, device(), 1, 10, plan);
  EXPECT_EQ(prefetcher.next().targets.item(), -75);
  EXPECT_EQ(prefetcher.next().targets.item(), -76);
  EXPECT_TRUE(refuses([&] { prefetcher.next(); }, {"example 77 is damaged"}));

  data::Prefetcher endless(examples, device(), 1, INT64_MAX,
                           [](int64_t /*number*/) { return std::vector<int64_t>{1}; });
  EXPECT_EQ(endless.next().targets.item(), -1);
}

}  // namespace
}  // namespace wg::testing
