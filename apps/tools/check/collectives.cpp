#include <algorithm>
#include <limits>

#include <widegrad/apps/tools/check/collectives.h>

namespace wg::check {
namespace {

/// What a rank starts with. It tells ranks and places apart, and sums to at most 240, which every dtype
/// holds.
double contribution(int rank, int ranks, int64_t place) {
  return static_cast<double>((place * (rank + 2) + 7 * rank) % (240 / ranks + 1));
}

double total_contribution(int ranks, int64_t place) {
  double sum = 0;
  for (int rank = 0; rank < ranks; ++rank) sum += contribution(rank, ranks, place);
  return sum;
}

/// Compares `got`, which starts at place `first` of its buffer, and shares the verdict with the other ranks.
Outcome judge_collective(dist::Communicator& world, const dist::Work& work, const Tensor& got, int64_t first,
                         const std::function<double(int64_t)>& expected) {
  work.wait();
  const std::vector<double> values = got.to_vector<double>();
  std::string fault;
  for (int64_t i = 0; i < std::ssize(values) && fault.empty(); ++i) {
    if (values[i] == expected(first + i)) continue;
    fault = fmt::format("element {} on rank {} is {}, not {}", first + i, world.rank(), values[i],
                        expected(first + i));
  }
  std::vector<std::string> faults = world.all_gather_text(fault, "verdicts");
  faults.push_back(fault);  // in case the all-gather is what is broken
  const auto found = std::ranges::find_if(faults, [](const std::string& text) { return !text.empty(); });
  if (found == faults.end()) return {};
  return {.error = std::numeric_limits<double>::infinity(), .detail = *found};
}

void add_collectives(const std::shared_ptr<dist::Communicator>& world, DType dtype, int64_t shard,
                     std::vector<Case>& cases) {
  const int ranks = world->size();
  const auto add = [&](const char* name, const std::function<Outcome(const Tensor&)>& run) {
    cases.push_back(
        {"collectives", fmt::format("{} of {}[{}, {}]", name, dtype, ranks, shard), [=](Device device) {
           std::vector<double> mine(ranks * shard);
           for (int64_t i = 0; i < ranks * shard; ++i) mine[i] = contribution(world->rank(), ranks, i);
           return run(Tensor::from_vector(mine, {ranks, shard}, dtype, device));
         }});
  };
  const auto total = [=](int64_t place) { return total_contribution(ranks, place); };
  add("reduce-scatter", [=](const Tensor& buffer) {
    return judge_collective(*world, world->reduce_scatter(buffer, "check"), world->shard(buffer),
                            world->rank() * shard, total);
  });
  add("all-gather", [=](const Tensor& buffer) {
    return judge_collective(*world, world->all_gather(buffer, "check"), buffer, 0, [&](int64_t place) {
      return contribution(static_cast<int>(place / shard), ranks, place);
    });
  });
  add("all-reduce", [=](const Tensor& buffer) {
    return judge_collective(*world, world->all_reduce(buffer, "check"), buffer, 0, total);
  });
  add("broadcast", [=](const Tensor& buffer) {
    return judge_collective(*world, world->broadcast(buffer, ranks - 1, "check"), buffer, 0,
                            [&](int64_t place) { return contribution(ranks - 1, ranks, place); });
  });
}

}  // namespace

std::vector<Case> collective_cases(const std::shared_ptr<dist::Communicator>& world) {
  std::vector<Case> cases;
  for (const DType dtype :
       {DType::fp32, DType::bf16, DType::fp16, DType::fp64, DType::int64, DType::int32, DType::uint8}) {
    for (const int64_t shard : {1, 37}) add_collectives(world, dtype, shard, cases);
  }
  add_collectives(world, DType::fp32, 0, cases);
  // Both libraries cut buffers of over a megabyte into pieces.
  add_collectives(world, DType::fp32, 270'001, cases);
  return cases;
}

}  // namespace wg::check
