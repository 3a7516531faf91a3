#include <fstream>
#include <thread>

#include <widegrad/apps/tools/check/collectives.h>
#include <widegrad/core/graph.h>
#include <widegrad/dist/communicator.h>

#include "tests/dist/process.h"
#include "tests/support/ranks.h"
#include "tests/support/testing.h"

namespace wg::dist {
namespace {

using testing::on_ranks;
using testing::refuses;

WG_DEVICE_SUITE(Collectives);

TEST_P(Collectives, GiveExactResultsInEveryDtypeOnOneToFourRanks) {
  for (int ranks = 1; ranks <= 4; ++ranks) {
    on_ranks(ranks, device(), [&](const auto& world) {
      ASSERT_EQ(world->size(), ranks);
      for (const check::Case& trial : check::collective_cases(world)) {
        const check::Outcome outcome = trial.run(device());
        EXPECT_TRUE(outcome.passed()) << trial.name << ": " << outcome.detail;
      }
      const auto text_of = [](int rank) { return std::string(rank * 300, '\0') + std::string(rank, 'x'); };
      const std::vector<std::string> texts = world->all_gather_text(text_of(world->rank()), "texts");
      ASSERT_EQ(texts.size(), ranks);
      for (int rank = 0; rank < ranks; ++rank) EXPECT_EQ(texts[rank], text_of(rank));
      EXPECT_EQ(world->all_gather_text("", "nothing"), std::vector<std::string>(ranks));
    });
  }
}

TEST(CollectiveCases, CatchACommunicatorThatMovesNothing) {
  class Inert final : public Communicator {
   public:
    Inert() : Communicator(0, 2, Device::cpu()) {}
    void synchronize(std::string_view /*label*/) override {}

   private:
    Work issue(Collective collective) override {
      // The other rank seems to have nothing to report.
      if (collective.name.ends_with("(verdicts)"))
        collective.tensor.copy_from(Tensor::zeros(collective.tensor.shape(), collective.tensor.dtype()));
      return {};
    }
  };
  for (const check::Case& trial : check::collective_cases(std::make_shared<Inert>())) {
    if (trial.name.ends_with("37]")) {
      EXPECT_FALSE(trial.run(Device::cpu()).passed()) << trial.name;
    }
  }
}

TEST_P(Collectives, KeepThePrecisionOfTheDtype) {
  on_ranks(2, device(), [](const auto& world) {
    const bool first = world->rank() == 0;
    const Tensor floats = Tensor::full({2}, first ? 256 : 1, DType::fp32, device());
    const Tensor counts = Tensor::from_vector<int64_t>({first ? int64_t{1} << 60 : 1}).to(device());
    world->reduce_scatter(floats, "gradients").wait();
    world->all_reduce(counts, "tokens").wait();
    EXPECT_EQ(world->shard(floats).item(), 257);
    EXPECT_EQ(counts.item<int64_t>(), (int64_t{1} << 60) + 1);
  });
}

TEST_P(Collectives, RoundAlikeOnEveryRank) {
  on_ranks(3, device(), [](const auto& world) {
    for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
      std::vector<double> exact(1001);
      for (int rank = 0; rank < 3; ++rank) {
        const auto theirs = testing::random_tensor({1001}, dtype, Device::cpu(), rank).to_vector<double>();
        for (size_t i = 0; i < exact.size(); ++i) exact[i] += theirs[i];
      }
      const Tensor sum = testing::random_tensor({1001}, dtype, device(), world->rank());
      world->all_reduce(sum, "noise").wait();
      // Two additions, each within the dtype's unit roundoff.
      const double roundoff = dtype == DType::fp32 ? 0x1p-24 : dtype == DType::fp16 ? 0x1p-11 : 0x1p-8;
      EXPECT_LT(testing::relative_error(sum, exact), 2 * roundoff);
      const Tensor host = sum.to(Device::cpu());
      const std::string bits(reinterpret_cast<const char*>(host.bytes()), host.nbytes());
      EXPECT_EQ(world->all_gather_text(bits, "replicas"), std::vector(3, bits));
    }
  });
}

// Nothing between these steps makes the host wait, so on a GPU only events keep them in order.
TEST_P(Collectives, RunBetweenTheWorkBeforeAndAfterThem) {
  on_ranks(2, device(), [](const auto& world) {
    const Tensor source = Tensor::full({8}, world->rank() + 1, DType::fp32, device());
    const Tensor buffer = Tensor::zeros({8}, DType::fp32, device()), result = Tensor::empty_like(buffer);
    world->synchronize("set-up");
    buffer.copy_from_async(source);
    const Work scatter = world->reduce_scatter(buffer, "first");
    world->all_gather(buffer, "second").wait();
    result.copy_from_async(buffer);
    EXPECT_EQ(result.to_vector(), std::vector<float>(8, 3));
  });
}

TEST_P(Collectives, KeepAnAbandonedTensorUntilTheyFinish) {
  on_ranks(2, device(), [](const auto& world) {
    static_cast<void>(world->all_reduce(Tensor::full({64}, 1, DType::fp32, device()), "abandoned"));
    const Tensor next = Tensor::full({64}, 5, DType::fp32, device());
    world->barrier("end");
    EXPECT_EQ(next.to_vector(), std::vector<float>(64, 5));
  });
}

TEST_P(Collectives, ABarrierWaitsForTheSlowestRank) {
  on_ranks(3, device(), [](const auto& world) {
    if (world->rank() == 2) {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      std::ofstream(testing::shared_dir() / "late") << "here";
    }
    world->barrier("files");
    EXPECT_TRUE(exists(testing::shared_dir() / "late"));
  });
}

TEST_P(Collectives, RefuseTensorsThatTheyCannotCarry) {
  on_ranks(2, device(), [](const auto& world) {
    const auto zeros = [](const Shape& shape, DType dtype = DType::fp32) {
      return Tensor::zeros(shape, dtype, device());
    };
    EXPECT_TRUE(refuses([&] { world->reduce_scatter(zeros({3}), "odd").wait(); },
                        {"reduce-scatter (odd)", "2 ranks"}));
    EXPECT_TRUE(refuses([&] { world->all_gather(zeros({2, 2}).t(), "x").wait(); }, {"contiguous"}));
    EXPECT_TRUE(refuses([&] { world->all_reduce(zeros({2}, DType::int16), "x").wait(); }, {"int16"}));
    EXPECT_TRUE(refuses([&] { world->all_reduce(Tensor(), "x").wait(); }, {"undefined"}));
    EXPECT_TRUE(refuses([&] { world->broadcast(zeros({2}), 2, "x").wait(); }, {"root 2"}));
    world->barrier("still in step");
  });
}

TEST(Nccl, CollectivesRunAgainWithEachLaunchOfAGraph_cuda) {
  on_ranks(2, Device::cuda(), [](const auto& world) {
    const Tensor buffer = Tensor::full({4}, world->rank() + 1, DType::fp32, world->device());
    const auto sum = [&] {
      const Work scatter = world->reduce_scatter(buffer, "first");
      world->all_gather(buffer, "second").wait();
    };
    sum();
    const Graph graph(world->device(), sum);
    for (const float expected : {6.0F, 12.0F}) {
      graph.launch();
      world->synchronize("graph");
      EXPECT_EQ(buffer.to_vector(), std::vector(4, expected));
    }
  });
}

TEST(Gloo, ACollectiveRunsWhileItsCallerDoesSomethingElse) {
  on_ranks(2, Device::cpu(), [](const auto& world) {
    const Tensor tensor = Tensor::full({4}, 1);
    const std::filesystem::path finished = testing::shared_dir() / "finished";
    const Work work = world->all_reduce(tensor, "background");
    // Rank 0 waits only after rank 1 has the result, which needs rank 0's part to have run by itself.
    ASSERT_TRUE(testing::eventually([&] { return world->rank() == 1 || exists(finished); }));
    work.wait();
    std::ofstream(finished) << "yes";
    EXPECT_EQ(tensor.to_vector(), std::vector<float>(4, 2));
  });
}

TEST(Gloo, RanksThatAreOutOfStepAreToldHow) {
  on_ranks(3, Device::cpu(), [](const auto& world) {
    try {
      world->all_reduce(Tensor::zeros({world->rank() == 2 ? 5 : 4}), "loss").wait();
      ADD_FAILURE() << "nothing was thrown";
    } catch (const Error& error) {
      EXPECT_STREQ(error.what(),
                   "the ranks are out of step: rank 0 issued all-reduce (loss) on fp32[4], but rank 2 issued "
                   "all-reduce (loss) on fp32[5]");
    }
    EXPECT_THROW(world->barrier("afterwards"), Error);
  });
}

}  // namespace
}  // namespace wg::dist
