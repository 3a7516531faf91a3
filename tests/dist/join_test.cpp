// Runs whose ranks the test starts by hand, as an outside launcher would, and which go wrong in every way.
#include <csignal>
#include <deque>
#include <fstream>
#include <thread>

#include <netinet/in.h>
#include <sys/socket.h>
#ifndef WG_WITHOUT_GLOO
#include <gloo/common/error.h>
#endif

#include <widegrad/apps/data/corpus.h>
#include <widegrad/core/graph.h>
#include <widegrad/core/log.h>
#include <widegrad/dist/launch.h>
#include <widegrad/dist/rendezvous/channel.h>

#include "tests/dist/process.h"
#include "tests/emu/faults.h"
#include "tests/support/testing.h"

namespace wg::dist {
namespace {

using testing::Process;

/// Joins, and sums the ranks' numbers twice. In between, rank VICTIM meets its FATE.
int rank_main() {
  // Short timeouts are safe because no rank joins before all have been loaded.
  const std::filesystem::path go = process_variable("GO");
  std::fputs("loaded\n", stderr);
  testing::eventually([&] { return exists(go); });

  set_deterministic(process_variable("FATE") == "deterministic");
  const auto world =
      join({.device = process_variable("DEVICE"), .share_gpu = process_variable("SHARE") == "yes"});
  const Tensor sum = Tensor::full({1}, world->rank() + 1, DType::fp32, world->device());
  const auto reduce = [&] { world->all_reduce(sum, "loss").wait(); };
  std::optional<Graph> graph;
  if (process_variable("FATE") == "kill in graph") graph.emplace(world->device(), reduce);
  world->barrier("start");
  if (process_variable("VICTIM") == std::to_string(world->rank())) {
    // The others may still be finishing the barrier.
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    const std::string fate = process_variable("FATE");
    if (fate == "return") return 0;
    if (fate == "throw") fail("a fault of its own");
    if (fate == "nap") logging::info("napping");
    if (fate.starts_with("dawdle")) std::this_thread::sleep_for(std::chrono::minutes(5));
    std::raise(fate.starts_with("kill") ? SIGKILL : SIGSTOP);
  }
  if (process_variable("FATE") == "dawdle, and jam the driver") emu::faults().queries_block = true;
  if (graph) {
    graph->launch();
    world->synchronize("loss");
  } else {
    reduce();
  }
  const float total = sum.item();
  logging::info("NVLS {}, connecting late {}", process_variable("NCCL_NVLS_ENABLE"),
                process_variable("NCCL_RUNTIME_CONNECT"));
  logging::info("sum {} on {} with {} threads", total, world->device(), num_threads());
  return 0;
}

/// A loopback port that was free a moment ago.
std::string free_port() {
  const Socket probe(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof address;
  WG_ENSURE(bind(probe.descriptor(), reinterpret_cast<sockaddr*>(&address), length) == 0, "no port is free");
  getsockname(probe.descriptor(), reinterpret_cast<sockaddr*>(&address), &length);
  return std::to_string(ntohs(address.sin_port));
}

/// Starts ranks and holds them at the line until go().
class Launcher {
 public:
  explicit Launcher(Device device = {}) : device_(device) {}

  Process& start(const std::string& run, int rank, int size, Process::Variables variables = {}) {
    variables.insert({{"RANK", std::to_string(rank)},
                      {"WORLD_SIZE", std::to_string(size)},
                      {"WIDEGRAD_RUN_ID", (folder_ / run).string()},
                      {"WIDEGRAD_TIMEOUT", "50"},
                      {"DEVICE", device_.is_cuda() ? "cuda" : "cpu"},
                      {"SHARE", "yes"},
                      {"GO", (folder_ / "go").string()}});
    return processes_.emplace_back(variables,
                                   folder_ / fmt::format("{}-rank{}.{}", run, rank, processes_.size()));
  }

  void go() {
    for (const Process& process : processes_) {
      ASSERT_TRUE(testing::eventually([&] { return process.output().find("loaded") != std::string::npos; }));
    }
    folder_.write("go", "");
  }

 private:
  Device device_;
  testing::ScratchDir folder_;
  std::deque<Process> processes_;
};

/// Ranks that take themselves to be on different machines, and so meet over TCP.
Process::Variables over_tcp(const std::string& port) {
  return {{"LOCAL_WORLD_SIZE", "1"}, {"MASTER_ADDR", "127.0.0.1"}, {"MASTER_PORT", port}};
}

WG_DEVICE_SUITE(LostRank);

/// Rank 0 meets `fate` in one run of three and rank 1 in another. Every survivor has to name it.
void expect_blame(Device device, const std::string& fate, const std::string& timeout,
                  const std::string& operation, const std::string& blame) {
  testing::in_started_process(rank_main);
  if (device.is_cuda() && cuda_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  Launcher launcher(device);
  std::vector<std::pair<Process*, int>> survivors;
  for (const int victim : {0, 1}) {
    for (int rank = 0; rank < 3; ++rank) {
      if (rank == victim && fate == "absent") continue;
      Process& process =
          launcher.start(fmt::format("victim{}", victim), rank, 3,
                         {{"VICTIM", std::to_string(victim)}, {"FATE", fate}, {"WIDEGRAD_TIMEOUT", timeout}});
      if (rank != victim) survivors.emplace_back(&process, victim);
    }
  }
  launcher.go();
  for (const auto& [process, victim] : survivors) {
    EXPECT_TRUE(process->ends_with(1, {operation, fmt::format("rank {} {}", victim, blame)}));
  }
}

/// Long enough for healthy ranks to connect. Real GPUs take several seconds to set NCCL up.
std::string short_timeout(Device device) {
  return device.is_cuda() && std::filesystem::exists("/dev/nvidiactl") ? "30" : "3";
}

// These three must end long before their timeout, which is beyond the test's patience.
TEST_P(LostRank, OneThatIsKilledIsNamedAtOnce) {
  expect_blame(device(), "kill", "600", "all-reduce (loss) failed", "has exited");
}

TEST(LostRankInGraph, IsNamedAtOnce_cuda) {
  expect_blame(Device::cuda(), "kill in graph", "600", "(loss) failed", "has exited");
}

TEST_P(LostRank, OneThatReturnsEarlyIsNamedAtOnce) {
  expect_blame(device(), "return", "600", "all-reduce (loss) failed", "has exited");
}

TEST_P(LostRank, OneThatThrowsSaysWhyAndAllEndLongBeforeTheTimeout) {
  testing::in_started_process(rank_main);
  Launcher launcher(device());
  const Process::Variables variables = {{"VICTIM", "1"}, {"FATE", "throw"}, {"WIDEGRAD_TIMEOUT", "600"}};
  Process &first = launcher.start("run", 0, 3, variables), &thrower = launcher.start("run", 1, 3, variables),
          &third = launcher.start("run", 2, 3, variables);
  launcher.go();
  EXPECT_TRUE(thrower.ends_with(1, {"a fault of its own"}));
  for (Process* other : {&first, &third}) EXPECT_TRUE(other->ends_with(1, {"rank 1 has exited"}));
}

TEST(SharedMachine, TextInMemoryHasToFitInOneRanksShare) {
  testing::in_started_process([] {
    const auto world = join({.device = "cpu"});
    const testing::ScratchDir folder;
    folder.write("large.txt", "A line of text.\n");
    std::vector<data::DataFile> files = data::find_data_files({folder / "large.txt"});
    files.at(0).bytes = device_info(Device::cpu()).memory_bytes / 3 * 2;
    const bool refused =
        testing::refuses([&] { data::Corpus(files, {}, 256); }, {"too much to tokenize in memory"});
    return refused ? 0 : 1;
  });
  Launcher launcher;
  Process &first = launcher.start("run", 0, 2), &second = launcher.start("run", 1, 2);
  for (Process* rank : {&first, &second}) EXPECT_TRUE(rank->ends_with(0, {}));
}

TEST_P(LostRank, OneThatIsStoppedIsNamedAfterTheTimeout) {
  expect_blame(device(), "stop", short_timeout(device()), "all-reduce (loss)", "stopped responding");
}

TEST_P(LostRank, NoneIsBlamedForAPauseOfTheWholeJob) {
  testing::in_started_process(rank_main);
  Launcher launcher(device());
  const std::string timeout = short_timeout(device());
  const Process::Variables variables = {{"VICTIM", "1"}, {"FATE", "nap"}, {"WIDEGRAD_TIMEOUT", timeout}};
  Process &waiting = launcher.start("run", 0, 2, variables),
          &napping = launcher.start("run", 1, 2, variables);
  launcher.go();
  ASSERT_TRUE(testing::eventually([&] { return napping.output().find("napping") != std::string::npos; }));
  waiting.send(SIGSTOP);
  std::this_thread::sleep_for(std::chrono::seconds(std::stoi(timeout) + 1));
  waiting.send(SIGCONT);
  std::this_thread::sleep_for(std::chrono::milliseconds(400));
  napping.send(SIGCONT);
  // Gloo keeps the time itself, and cannot go on once that has run out.
  EXPECT_TRUE(device().is_cuda() ? waiting.ends_with(0, {"sum 3"})
                                 : waiting.ends_with(1, {"the job was paused for"}));
}

TEST_P(LostRank, OneThatIsBusyElsewhereIsNamedAfterTheTimeout) {
  expect_blame(device(), "dawdle", short_timeout(device()), "all-reduce (loss)",
               "kept running but never got there");
}

TEST(LostRankBehindTheDriver, IsNamedAfterTheTimeout_cuda) {
  if (std::filesystem::exists("/dev/nvidiactl")) GTEST_SKIP() << "only an emulated driver can be jammed";
  expect_blame(Device::cuda(), "dawdle, and jam the driver", short_timeout(Device::cuda()), "timed out",
               "kept running but never got there");
}

TEST_P(LostRank, OneThatNeverStartsIsNamedAfterTheTimeout) {
  expect_blame(device(), "absent", "2", "rendezvous", "never joined");
}

TEST(Rendezvous, SaysWithinSecondsWhoIsMissing) {
  testing::in_started_process(rank_main);
  Launcher launcher;
  // What a shell from `srun -n 3 --pty bash` has.
  const Process& in_shell =
      launcher.start("shell", 0, 3, {{"RANK", ""}, {"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "3"}});
  const Process& without_first = launcher.start("other", 1, 2);
  launcher.go();
  EXPECT_TRUE(testing::eventually([&] {
    return in_shell.output().find(
               "still waiting for rank 1, rank 2, of the 3 ranks that srun announced. In a shell") !=
               std::string::npos &&
           without_first.output().find("still waiting for rank 0") != std::string::npos;
  }));
}

TEST(NcclSettings, ThatWouldBreakARunAreOverridden_cuda) {
  testing::in_started_process(rank_main);
  if (cuda_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  Launcher launcher(Device::cuda());
  const Process::Variables variables = {
      {"FATE", "deterministic"}, {"NCCL_COMM_BLOCKING", "0"}, {"NCCL_GRAPH_MIXING_SUPPORT", "0"}};
  Process &first = launcher.start("run", 0, 2, variables), &second = launcher.start("run", 1, 2, variables);
  launcher.go();
  for (Process* rank : {&first, &second}) {
    EXPECT_TRUE(rank->ends_with(0, {"using NCCL_COMM_BLOCKING=1", "using NCCL_GRAPH_MIXING_SUPPORT=1",
                                    "NVLS 0, connecting late 0", "sum 3"}));
  }
}

TEST(SharedMemory, IsHeldToWhatNcclTakesForEachRank) {
  const testing::ScratchDir folder;
  EXPECT_EQ(shared_memory_problem(2, folder.path()), "");
  EXPECT_NE(shared_memory_problem(1 << 30, folder.path()).find("--shm-size"), std::string::npos);
  EXPECT_NE(shared_memory_problem(2, folder / "absent").find("has 0 B free"), std::string::npos);
}

TEST(Rendezvous, WorksAgainAfterARunOfTheSameNameIsKilled) {
  testing::in_started_process(rank_main);
  for (const Process::Variables& where : {Process::Variables{}, over_tcp(free_port())}) {
    Launcher launcher;
    Process::Variables doomed = where;
    doomed.insert({{"VICTIM", "0"}, {"FATE", "kill"}});
    launcher.start("run", 0, 2, doomed);
    Process& orphan = launcher.start("run", 1, 2, doomed);
    launcher.go();
    ASSERT_TRUE(orphan.ends_with(1, {"rank 0 has exited"}));

    Process &second = launcher.start("run", 1, 2, where), &first = launcher.start("run", 0, 2, where);
    EXPECT_TRUE(first.ends_with(0, {"sum 3"}));
    EXPECT_TRUE(second.ends_with(0, {"sum 3"}));
  }
}

TEST(Rendezvous, TurnsAwayProcessesThatDoNotBelongAndCarriesOn) {
  testing::in_started_process(rank_main);
  const std::string port = free_port();
  Launcher launcher;
  Process& host = launcher.start("new", 0, 3, over_tcp(port));
  Process& stale = launcher.start("old", 1, 3, over_tcp(port));
  Process& miscounted = launcher.start("new", 1, 2, over_tcp(port));
  Process& twin = launcher.start("new", 1, 3, over_tcp(port));
  Process& other_twin = launcher.start("new", 1, 3, over_tcp(port));
  launcher.go();
  EXPECT_TRUE(stale.ends_with(2, {"another run", "WIDEGRAD_PORT"}));
  EXPECT_TRUE(miscounted.ends_with(2, {"3 ranks, not 2"}));
  const auto turned_away = [](const Process& process) {
    return process.output().find("has joined as rank 1") != std::string::npos;
  };
  ASSERT_TRUE(testing::eventually([&] { return turned_away(twin) || turned_away(other_twin); }));
  EXPECT_TRUE(launcher.start("newer", 0, 3, over_tcp(port)).ends_with(2, {"port " + port, "WIDEGRAD_PORT"}));

  // A health check or a browser: one connection says nothing, and one speaks another protocol.
  const Placement placement{.host = "127.0.0.1", .port = std::stoi(port)};
  const Socket silent = connect_to_rank_zero(placement, Clock::now());
  const Socket foreign = connect_to_rank_zero(placement, Clock::now());
  const std::string_view request = "GET / HTTP/1.0\r\n\r\n";
  ASSERT_EQ(send(foreign.descriptor(), request.data(), request.size(), 0), request.size());

  EXPECT_TRUE(launcher.start("new", 2, 3, over_tcp(port)).ends_with(0, {"sum 6"}));
  EXPECT_TRUE((turned_away(twin) ? other_twin : twin).ends_with(0, {"sum 6"}));
  EXPECT_TRUE(host.ends_with(0, {"sum 6"}));
}

TEST(Rendezvous, RanksShareTheCoresUnlessToldOtherwise) {
  testing::in_started_process(rank_main);
  Launcher launcher;
  Process& sharing = launcher.start("run", 0, 2, {{"OMP_NUM_THREADS", ""}});
  Process& told = launcher.start("run", 1, 2, {{"OMP_NUM_THREADS", "3"}});
  launcher.go();
  EXPECT_TRUE(
      sharing.ends_with(0, {fmt::format("with {} threads", std::max(1, device_info({}).processors / 2))}));
  EXPECT_TRUE(told.ends_with(0, {"with 3 threads"}));
}

#ifndef WG_WITHOUT_GLOO
TEST(Gloo, AnErrorOnItsOwnThreadIsAnExitAndNotAnAbort) {
  testing::in_started_process([] {
    const auto world = join({.device = "cpu"});
    world->barrier("start");
    std::fputs("past the barrier\n", stderr);
    if (process_variable("FATE") == "exit") std::_Exit(0);
    if (process_variable("FATE") == "dawdle") std::this_thread::sleep_for(std::chrono::minutes(5));
    testing::eventually([] { return std::filesystem::exists(process_variable("THROW")); });
    std::thread([] { throw gloo::IoException("broken pipe"); }).join();
    return 0;
  });
  for (const bool exits : {true, false}) {
    const testing::ScratchDir folder;
    Launcher launcher;
    Process& survivor = launcher.start("run", 0, 2, {{"THROW", (folder / "throw").string()}});
    Process& peer = launcher.start("run", 1, 2, {{"FATE", exits ? "exit" : "dawdle"}});
    ASSERT_TRUE(testing::eventually([&] { return peer.output().find("past the") != std::string::npos; }));
    ASSERT_TRUE(!exits || peer.ends_with(0, {}));
    folder.write("throw", "");
    EXPECT_TRUE(survivor.ends_with(
        1, {exits ? "failed: rank 1 has exited" : "failed: rank 1 kept running", "Gloo says"}));
  }
}
#endif

class GpuChoice : public ::testing::Test {
 protected:
  void SetUp() override {
    testing::in_started_process(rank_main);
    if (cuda_device_count() < 4) GTEST_SKIP() << "needs 4 GPUs";
  }

  Launcher launcher_{Device::cuda()};
};

TEST_F(GpuChoice, TheLocalRankCountsOnlyWhenSeveralAreVisible_cuda) {
  Process& confined = launcher_.start("run", 0, 2, {{"LOCAL_RANK", "3"}, {"CUDA_VISIBLE_DEVICES", "1"}});
  Process& roaming = launcher_.start("run", 1, 2, {{"LOCAL_RANK", "3"}, {"CUDA_VISIBLE_DEVICES", "0,1,2,3"}});
  launcher_.go();
  EXPECT_TRUE(confined.ends_with(0, {"sum 3 on cuda:0"}));
  EXPECT_TRUE(roaming.ends_with(0, {"sum 3 on cuda:3"}));
}

TEST_F(GpuChoice, TwoRanksOnOneGpuAreRefused_cuda) {
  Process& first = launcher_.start("run", 0, 2, {{"CUDA_VISIBLE_DEVICES", "1"}, {"SHARE", "no"}});
  Process& second = launcher_.start("run", 1, 2, {{"CUDA_VISIBLE_DEVICES", "0,1"}, {"SHARE", "no"}});
  launcher_.go();
  for (Process* rank : {&first, &second})
    EXPECT_TRUE(rank->ends_with(2, {"rank 0 and rank 1 are on the same GPU", "share a GPU"}));
}

TEST_F(GpuChoice, RanksThatMayShareTakeTheGpusInTurn_cuda) {
  const Process::Variables two = {{"CUDA_VISIBLE_DEVICES", "0,1"}};
  Process &first = launcher_.start("run", 0, 3, two), &second = launcher_.start("run", 1, 3, two),
          &third = launcher_.start("run", 2, 3, two);
  launcher_.go();
  EXPECT_TRUE(first.ends_with(0, {"ranks share a GPU, which is slow", "sum 6 on cuda:0"}));
  EXPECT_TRUE(second.ends_with(0, {"sum 6 on cuda:1"}));
  EXPECT_TRUE(third.ends_with(0, {"sum 6 on cuda:0"}));
}

TEST_F(GpuChoice, ARankWithoutAGpuAmongRanksWithOneIsRefused_cuda) {
  Process& first = launcher_.start("run", 0, 2);
  Process& second = launcher_.start("run", 1, 2, {{"DEVICE", "cpu"}});
  launcher_.go();
  for (Process* rank : {&first, &second})
    EXPECT_TRUE(rank->ends_with(2, {"rank 0 runs on a GPU but rank 1"}));
}

}  // namespace
}  // namespace wg::dist
