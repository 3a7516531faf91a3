#include <algorithm>
#include <chrono>

#include <fmt/ranges.h>
#include <unistd.h>

#include <widegrad/apps/run/together.h>
#include <widegrad/apps/tools/check/cluster.h>
#include <widegrad/core/file.h>
#include <widegrad/core/format.h>
#include <widegrad/kernels/matmul.h>

namespace wg::check {
namespace {

/// The seconds that `work` takes on each rank, at its best.
std::vector<double> seconds_by_rank(dist::Communicator& world, const std::function<void()>& work) {
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int round = 0; round < 3; ++round) {
    world.barrier("timing");
    const auto began = std::chrono::steady_clock::now();
    work();
    world.synchronize("timing");
    best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - began);
  }
  std::vector<double> seconds;
  for (const std::string& text : world.all_gather_text(fmt::to_string(best.count()), "timing"))
    seconds.push_back(std::stod(text));
  return seconds;
}

/// Sizes grow until the work takes this long.
constexpr double kLongEnough = 0.02;

}  // namespace

std::string bus_bandwidths(dist::Communicator& world) {
  const double others = double(world.size() - 1) / world.size();
  std::vector<std::string> parts;
  const auto measure = [&](const char* name, double traffic,
                           const std::function<dist::Work(const Tensor&)>& issue) {
    for (int64_t count = 1 << 18;; count *= 4) {
      const Tensor buffer = Tensor::zeros({world.size(), count / world.size()}, DType::fp32, world.device());
      const double seconds = std::ranges::max(seconds_by_rank(world, [&] { issue(buffer).wait(); }));
      if (seconds < kLongEnough && count < 1 << 26) continue;
      parts.push_back(fmt::format("{} {:.3g}", name, traffic * double(buffer.nbytes()) / seconds / 1e9));
      return;
    }
  };
  measure("reduce-scatter", others, [&](const Tensor& x) { return world.reduce_scatter(x, "timing"); });
  measure("all-gather", others, [&](const Tensor& x) { return world.all_gather(x, "timing"); });
  measure("all-reduce", 2 * others, [&](const Tensor& x) { return world.all_reduce(x, "timing"); });
  measure("broadcast", 1, [&](const Tensor& x) { return world.broadcast(x, 0, "timing"); });
  return fmt::format("GB/s: {}", fmt::join(parts, ", "));
}

std::string slowest_rank(dist::Communicator& world) {
  for (int64_t side = 128;; side *= 2) {
    const Tensor x = Tensor::full({side, side}, 0.01, DType::bf16, world.device());
    std::vector<double> seconds = seconds_by_rank(world, [&] { kernels::matmul(x, x); });
    const auto [fastest, slowest] = std::ranges::minmax_element(seconds);
    if (*slowest < kLongEnough && side < 8192) continue;
    return fmt::format("rank {} is the slowest: a product takes {:.2f} times as long as on rank {}",
                       slowest - seconds.begin(), *slowest / *fastest, fastest - seconds.begin());
  }
}

void require_shared_folder(dist::Communicator& world, const std::filesystem::path& folder) {
  const std::filesystem::path trial =
      folder / (".widegrad-doctor-" + world.all_gather_text(fmt::to_string(getpid()), "naming a folder")[0]);
  const wg::detail::ScopeExit tidy([&] {
    std::error_code ignored;
    if (world.rank() == 0) std::filesystem::remove_all(trial, ignored);
  });
  train::on_first_rank(world, "making a folder", [&] {
    WG_REQUIRE(std::filesystem::is_directory(folder), "{} is not a folder", folder.string());
    make_folder(trial / "before");
  });
  train::together(world, "writing in a folder", [&] {
    train::await_path(trial / "before", world);
    write_file(trial / "before" / fmt::to_string(world.rank()), "written");
    return std::string();
  });
  train::on_first_rank(world, "renaming a folder",
                       [&] { std::filesystem::rename(trial / "before", trial / "after"); });
  train::together(world, "reading a folder", [&] {
    const std::filesystem::path neighbours =
        trial / "after" / fmt::to_string((world.rank() + 1) % world.size());
    train::await_path(neighbours, world);
    WG_REQUIRE(read_file(neighbours) == "written", "rank {} reads other bytes than were written",
               world.rank());
    return std::string();
  });
}

}  // namespace wg::check
