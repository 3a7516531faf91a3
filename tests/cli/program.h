// Runs the real `widegrad` program, and reads what a run left behind.
#pragma once

#include <map>
#include <optional>

#include <sys/resource.h>

#include <widegrad/apps/run/metrics.h>
#include <widegrad/core/json.h>

#include "tests/support/testing.h"

namespace wg::testing {

using Words = std::vector<std::string>;

Words operator+(Words first, const Words& second);

struct Exit {
  int status = 0;  ///< Negative for a signal.
  std::string out, err;
};

/// Llama 3 8B's config.json.
inline constexpr const char* kLlama8BConfig =
    R"({"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192,
      "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
      "num_key_value_heads": 8, "rope_theta": 500000, "tie_word_embeddings": false})";

struct ProcessOptions {
  rlim_t file_size_limit = 0;                         ///< In bytes; 0 for none.
  bool closed_output = false;                         ///< Standard output is a pipe that nobody reads.
  bool no_streams = false;                            ///< Standard output and error are closed.
  rlim_t memory_limit = 0;                            ///< Of the address space, in bytes; 0 for none.
  int output = -1;                                    ///< A descriptor to use as standard output.
  std::string example = {};                           ///< An example program to run in place of `widegrad`.
  std::optional<std::string> input = {};              ///< All of standard input.
  std::map<std::string, std::string> variables = {};  ///< More for its environment.
};

/// `widegrad`, or `widegrad-emu` in the emulated tests, started in `folder`. It does not outlive this object.
class Process {
 public:
  Process(const std::filesystem::path& folder, const Words& arguments, const ProcessOptions& options = {});
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  bool running();
  void send(int signal);
  Exit wait();

 private:
  ScratchDir streams_;
  int id_;
  std::optional<int> status_;
};

/// Succeeds when the program exited with `status` and wrote every one of `fragments` to standard error.
::testing::AssertionResult exited(const Exit& exit, int status, const Words& fragments = {});

/// What a program printed, which has to have succeeded.
Json json_output(const Exit& exit);

/// The folder of the running test program.
std::filesystem::path test_program_folder();

/// A scratch folder with "text.txt" and "model", a config for a model that trains in milliseconds.
class Workshop : public ScratchDir {
 public:
  explicit Workshop(Device device = {});

  Exit run(const Words& arguments, const ProcessOptions& options = {}) const;
  /// The arguments that train that model on that text into `out`. Later flags override these.
  Words training(const std::string& out) const;
  Exit train(const std::string& out, const Words& more = {}) const { return run(training(out) + more); }

  /// Waits until the run has recorded `step`. False if the process ends first.
  bool reaches(Process& process, const std::string& out, int64_t step) const;
  std::vector<train::StepMetrics> metrics(const std::string& out) const;
  /// The lines of metrics.jsonl without their timings.
  Words history(const std::string& out) const;
  /// The checksum of each weight, master and moment in the newest checkpoint, and its counters.
  std::map<std::string, std::string> state(const std::string& out) const;
  /// The checksum of every file under a folder.
  std::map<std::string, std::string> files(const std::string& folder) const;

 private:
  Device device_;
};

}  // namespace wg::testing
