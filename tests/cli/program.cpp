#include "tests/cli/program.h"

#include <algorithm>
#include <csignal>
#include <fstream>
#include <thread>

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <widegrad/apps/run/run_folder.h>

namespace wg::testing {

namespace fs = std::filesystem;

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

fs::path test_program_folder() { return fs::read_symlink("/proc/self/exe").parent_path(); }

Process::Process(const fs::path& folder, const Words& arguments, const ProcessOptions& options) {
  const bool emulated = fs::read_symlink("/proc/self/exe").string().ends_with("_emu_test");
  Words words = Words{test_program_folder() / (emulated ? "widegrad-emu" : "../bin/widegrad")} + arguments;
  if (!options.example.empty()) words[0] = test_program_folder() / "../bin" / options.example;
  std::vector<char*> argv;
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  const fs::path out = streams_.write("out", ""), err = streams_.write("err", "");
  const fs::path in = streams_.write("in", options.input.value_or(""));
  id_ = fork();
  WG_ENSURE(id_ >= 0, "cannot fork");
  if (id_ > 0) return;

  dup2(open(out.c_str(), O_WRONLY | O_APPEND), STDOUT_FILENO);
  dup2(open(err.c_str(), O_WRONLY | O_APPEND), STDERR_FILENO);
  if (options.input) dup2(open(in.c_str(), O_RDONLY), STDIN_FILENO);
  if (int ends[2]; options.closed_output && pipe(ends) == 0) {
    dup2(ends[1], STDOUT_FILENO);
    close(ends[0]);
  }
  if (options.output >= 0) dup2(options.output, STDOUT_FILENO);
  if (options.no_streams) {
    close(STDOUT_FILENO);
    close(STDERR_FILENO);
  }
  std::signal(SIGHUP, SIG_DFL);  // the tests may be running under nohup
  const rlimit limit{options.file_size_limit, options.file_size_limit};
  if (options.file_size_limit > 0) setrlimit(RLIMIT_FSIZE, &limit);
  const rlimit memory{options.memory_limit, options.memory_limit};
  if (options.memory_limit > 0) setrlimit(RLIMIT_AS, &memory);
  for (const auto& [name, value] : options.variables) setenv(name.c_str(), value.c_str(), 1);
  if (chdir(folder.c_str()) == 0) execv(argv[0], argv.data());
  _exit(127);
}

Process::~Process() {
  send(SIGKILL);
  if (!status_) waitpid(id_, nullptr, 0);
}

bool Process::running() {
  if (int status = 0; !status_ && waitpid(id_, &status, WNOHANG) == id_) status_ = status;
  return !status_;
}

void Process::send(int signal) {
  if (running()) kill(id_, signal);
}

Exit Process::wait() {
  if (!status_) waitpid(id_, &status_.emplace(), 0);
  const int status = status_.value_or(0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), read_file(streams_ / "out"),
          read_file(streams_ / "err")};
}

::testing::AssertionResult exited(const Exit& exit, int status, const Words& fragments) {
  if (exit.status != status)
    return ::testing::AssertionFailure() << "status " << exit.status << ":\n" << exit.err;
  for (const std::string& fragment : fragments) {
    if (exit.err.find(fragment) != std::string::npos) continue;
    return ::testing::AssertionFailure() << "no '" << fragment << "' in:\n" << exit.err;
  }
  return ::testing::AssertionSuccess() << exit.err;
}

Json json_output(const Exit& exit) {
  EXPECT_TRUE(exited(exit, 0));
  return Json::parse(exit.out, "standard output");
}

Workshop::Workshop(Device device) : device_(device) {
  std::string text;
  for (int i = 0; text.size() < 1000; ++i)
    text += fmt::format("{} times {} is {}.\n", i % 7, i % 5, i % 7 * (i % 5));
  write("text.txt", text);
  write(
      "model/config.json",
      R"({"model_type": "gpt2", "vocab_size": 256, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2})");
}

Exit Workshop::run(const Words& arguments, const ProcessOptions& options) const {
  return Process(path(), arguments, options).wait();
}

Words Workshop::training(const std::string& out) const {
  return {"train",
          "--data",
          "text.txt",
          "--model",
          "model",
          "--out",
          out,
          "--batch",
          "5",
          "--steps",
          "12",
          "--lr",
          "0.01",
          "--threads",
          "1",
          "--deterministic",
          "--share-gpu",
          "--device",
          device_.is_cpu() ? "cpu" : "cuda"};
}

bool Workshop::reaches(Process& process, const std::string& out, int64_t step) const {
  const fs::path file = path() / out / "metrics.jsonl";
  while (process.running()) {
    std::ifstream lines(file);
    if (std::count(std::istreambuf_iterator<char>(lines), {}, '\n') >= step) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

std::vector<train::StepMetrics> Workshop::metrics(const std::string& out) const {
  return train::read_metrics(path() / out);
}

Words Workshop::history(const std::string& out) const {
  Words lines;
  for (train::StepMetrics step : metrics(out)) {
    step.tokens_per_s = 0;
    step.mfu.reset();
    lines.push_back(to_json(step));
  }
  return lines;
}

std::map<std::string, std::string> Workshop::state(const std::string& out) const {
  const train::OpenCheckpoint checkpoint = train::read_run(path() / out);
  const optim::SavedState& saved = checkpoint.state;
  const optim::StateHeader& header = saved.header();
  std::map<std::string, std::string> sums = {
      {"counters", fmt::format("{} {} {} {} {}", checkpoint.manifest.step, checkpoint.manifest.position,
                               header.updates, header.loss_scale, header.steps_at_scale)}};
  for (const dist::ParameterSpec& parameter : header.parameters) {
    const auto add = [&](const std::string& kind, const Tensor& values) {
      sums[fmt::format("{} {}", parameter.name, kind)] = checksum({values.bytes(), size_t(values.nbytes())});
    };
    add("precise", saved.weight(parameter.name));
    for (const std::string& kind : header.rule_of(parameter).moments + Words{"weight"}) {
      const Tensor values = Tensor::empty({parameter.shape.numel()});
      saved.read_into(values, parameter.name, kind);
      add(kind, values);
    }
  }
  return sums;
}

std::map<std::string, std::string> Workshop::files(const std::string& folder) const {
  std::map<std::string, std::string> sums;
  for (const auto& entry : fs::recursive_directory_iterator(path() / folder)) {
    if (!entry.is_regular_file() || entry.path().filename() == ".lock") continue;
    sums[entry.path().lexically_relative(path() / folder)] = file_checksum(entry.path());
  }
  return sums;
}

}  // namespace wg::testing
