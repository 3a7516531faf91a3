// Sources: their tenths, their weights, and files that are named twice.
#include <algorithm>
#include <bit>
#include <numeric>
#include <set>

#include <widegrad/apps/data/order.h>
#include <widegrad/apps/data/sources.h>
#include <widegrad/kernels/softmax.h>

#include "tests/data/samples.h"
#include "tests/support/testing.h"

namespace wg::testing {
namespace {

using data::MixedDataset;
using data::Sources;
using Ids = std::vector<int64_t>;

Ids ids_from(int64_t first, int64_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

Ids join_ids(Ids first, const Ids& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// The targets that count, in order.
Ids scored_ids(const data::Dataset& set) {
  const Ids all = ids_from(0, set.size());
  Ids targets = read_batch(set, all).targets.to_vector<int64_t>();
  std::erase(targets, kernels::kIgnoreTarget);
  EXPECT_EQ(count_targets(set, all), std::ssize(targets));
  return targets;
}

/// A folder of shards in which no id occurs twice.
class Shards : public ScratchDir {
 public:
  std::filesystem::path add(const std::string& name, int64_t first, int64_t count) const {
    return write(name, llmc_shard<uint16_t>(ids_from(first, count)));
  }
};

data::TokenOptions windows_of(int64_t seq_len) { return {.seq_len = seq_len, .vocab_size = 60000}; }

MixedDataset mix_of(const Ids& sizes, const std::vector<double>& weights) {
  std::vector<MixedDataset::Part> parts;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const Tensor rows = Tensor::zeros({sizes[i], 1});
    parts.push_back({std::make_shared<data::TensorDataset>(rows, rows), weights[i]});
  }
  return MixedDataset(parts);
}

TEST(MixedDataset, KeepsItsSharesOverAnyStretchAndSkipsNoExample) {
  constexpr int64_t kSize = 7, kPositions = 3000;
  for (const std::vector<double>& weights : {std::vector<double>{3, 1}, {1, 1, 1}, {0.07, 5, 1.3, 2, 0.9}}) {
    const MixedDataset mix = mix_of(Ids(weights.size(), kSize), weights);
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    const Ids order = [&] {
      Ids all = ids_from(0, kPositions);
      for (int64_t& position : all) position = mix.example_at(position, 5);
      return all;
    }();
    std::set<Ids> epochs;
    for (size_t part = 0; part < weights.size(); ++part) {
      Ids own;
      double most = 0, least = 0;  // the lead over its share; their difference bounds every stretch
      for (int64_t position = 0; position < kPositions; ++position) {
        if (order[position] / kSize == int64_t(part)) own.push_back(order[position] % kSize);
        const double lead = double(own.size()) - double(position + 1) * weights[part] / total;
        most = std::max(most, lead);
        least = std::min(least, lead);
      }
      EXPECT_LT(most - least, std::bit_width(weights.size() - 1)) << part;
      epochs.emplace(own.begin(), own.begin() + kSize);
      for (auto epoch = own.begin(); own.end() - epoch >= kSize; epoch += kSize)
        EXPECT_TRUE(std::is_permutation(epoch, epoch + kSize, ids_from(0, kSize).begin()));
    }
    EXPECT_EQ(epochs.size(), weights.size());
  }
}

TEST(MixedDataset, ItsOrderIsFixedByTheRatiosAndTheSeed) {
  const MixedDataset mix = mix_of({5, 9}, {3, 1}), scaled = mix_of({5, 9}, {0.3, 0.1}),
                     alone = mix_of({9}, {2});
  Ids order;
  for (int64_t position = 0; position < 12; ++position) {
    order.push_back(mix.example_at(position, 1));
    const int64_t far = position + (int64_t{1} << 58);
    EXPECT_EQ(scaled.example_at(far, 1), mix.example_at(far, 1));
    EXPECT_EQ(alone.example_at(position, 1), data::EpochOrder(9, 1)[position]);
  }
  // Saved runs depend on it.
  EXPECT_EQ(order, (Ids{0, 1, 7, 4, 3, 2, 13, 4, 0, 3, 9, 1}));
  EXPECT_EQ(scaled.fingerprint(), mix.fingerprint());
  EXPECT_NE(mix_of({5, 9}, {2, 1}).fingerprint(), mix.fingerprint());
}

TEST(MixedDataset, RefusesPartsThatDoNotGoTogether) {
  EXPECT_THROW(mix_of({}, {}), InputError);
  EXPECT_THROW(mix_of({1, 0}, {1, 1}), InputError);
  EXPECT_THROW(mix_of({1, 1}, {1, 0}), InputError);
  const auto wide = std::make_shared<data::TensorDataset>(Tensor::zeros({1, 2}), Tensor::zeros({1, 1}));
  EXPECT_THROW(MixedDataset({mix_of({1}, {1}).parts()[0], {wide}}), InputError);
}

TEST(Sources, OneSourceGivesTheWindowsOfAPlainSplit) {
  const Shards dir;
  dir.add("a.bin", 0, 150);
  dir.add("b.bin", 150, 53);
  const Sources sources({dir.path()}, {}, windows_of(4));
  const data::TokenSplit plain = data::TokenDataset::split({dir.path()}, {}, windows_of(4));
  EXPECT_EQ(scored_ids(sources.train()), scored_ids(plain.train));
  EXPECT_EQ(scored_ids(*sources.validation()), scored_ids(plain.validation));
  EXPECT_EQ(sources.train().fingerprint(), plain.train.fingerprint());
}

TEST(Sources, EachGivesItsOwnTenth) {
  const Shards dir;
  const Sources::Paths paths = {dir.add("big.bin", 0, 1000), dir.add("small.bin", 5000, 50)};
  const Sources joined(paths, {}, windows_of(8));
  EXPECT_EQ(scored_ids(joined.train()), join_ids(ids_from(1, 899), ids_from(5000, 45)));
  EXPECT_EQ(scored_ids(*joined.validation()), join_ids(ids_from(901, 99), ids_from(5045, 5)));
  // Whole windows alone would leave all of the small one out.
  const Sources wide(paths, {}, windows_of(89));
  EXPECT_EQ(scored_ids(wide.train()), scored_ids(joined.train()));
  EXPECT_EQ(scored_ids(*wide.validation()), scored_ids(*joined.validation()));
  // Mixed, a window stays within its source, and the small one's last is padded.
  const Sources mixed(paths, {}, windows_of(8), {.mix = {1, 1}});
  EXPECT_EQ(scored_ids(mixed.train()), join_ids(ids_from(1, 896), ids_from(5001, 44)));
  EXPECT_EQ(scored_ids(*mixed.validation()), scored_ids(*joined.validation()));

  const Sources moved_border({dir.add("c.bin", 0, 100), dir.add("d.bin", 100, 200)}, {}, windows_of(8));
  const Sources same_tokens({dir.add("e.bin", 0, 200), dir.add("f.bin", 200, 100)}, {}, windows_of(8));
  EXPECT_NE(moved_border.train().fingerprint(), same_tokens.train().fingerprint());
}

TEST(Sources, AFileNamedTwiceNeverReachesBothSides) {
  namespace fs = std::filesystem;
  const Shards dir;
  const fs::path a = dir.add("set/a.bin", 0, 100), b = dir.add("set/b.bin", 100, 100), set = dir / "set";
  fs::create_symlink(a, dir / "link.bin");
  fs::create_hard_link(a, dir / "hard.bin");
  for (const fs::path& again : {a, dir / "link.bin", dir / "hard.bin", set / "../set/./a.bin"}) {
    for (const Sources& sources :
         {Sources({a, again, b}, {}, windows_of(1)), Sources({again, set}, {}, windows_of(1))}) {
      EXPECT_EQ(scored_ids(sources.train()), join_ids(ids_from(1, 89), ids_from(100, 90))) << again;
      EXPECT_EQ(scored_ids(*sources.validation()), join_ids(ids_from(91, 9), ids_from(190, 10)));
    }
    EXPECT_EQ(scored_ids(Sources({set, again}, {}, windows_of(1)).train()), ids_from(1, 179));
    EXPECT_EQ(scored_ids(Sources({set, again}, {}, windows_of(1), {.mix = {1, 2}}).train()),
              join_ids(ids_from(101, 89), ids_from(1, 89)));
    EXPECT_THROW(Sources({a, again}, {}, windows_of(1), {.mix = {1, 2}}), InputError);
    EXPECT_EQ(scored_ids(Sources({set}, {again}, windows_of(1)).train()), ids_from(101, 99));
    EXPECT_EQ(scored_ids(Sources({a, b}, {again}, windows_of(1)).train()), ids_from(101, 99));
  }
  const CapturedLog log;
  Sources({a}, {a}, windows_of(1)).log();
  EXPECT_EQ(log.count("is both training and validation data"), 1);
}

TEST(Sources, ASmallSetIsUsedToItsLastToken) {
  const Shards dir;
  const Sources::Paths paths = {dir.add("a.bin", 0, 300)};
  for (const int64_t seq_len : {30, 200, 269, 270, 1024}) {
    const Sources sources(paths, {}, windows_of(seq_len));
    EXPECT_EQ(sources.train().layout().input_shape[0], std::min<int64_t>(seq_len, 269));
    EXPECT_EQ(scored_ids(sources.train()), ids_from(1, 269));
    EXPECT_EQ(scored_ids(*sources.validation()), ids_from(271, 29));
  }
  EXPECT_EQ(scored_ids(*Sources::for_evaluation(paths, windows_of(1024)).data), ids_from(1, 299));
  EXPECT_EQ(Sources({dir.add("b.bin", 0, 19)}, {}, windows_of(1024)).validation(), nullptr);
  EXPECT_THROW(Sources({dir.add("c.bin", 0, 5)}, {}, windows_of(1024)), InputError);
}

TEST(Sources, ManyAreSummarisedInTheLog) {
  const Shards dir;
  Sources::Paths paths;
  for (int i = 0; i < 40; ++i) paths.push_back(dir.add(fmt::format("{}.bin", i), 20 * i, 20));
  const CapturedLog log;
  Sources(paths, {}, windows_of(4)).log();
  EXPECT_EQ(log.count("(llm.c shard): 18 tokens to train on, 2 to validate on"), 13);
  EXPECT_EQ(log.count("12.bin and 26 more (llm.c shard, 27 files): 486 tokens to train on, 54 to"), 1);
}

}  // namespace
}  // namespace wg::testing
