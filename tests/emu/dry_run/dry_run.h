// Takes real training steps through the CUDA backend with execution switched off, and counts what they ask
// for.
#pragma once

#include <string>

#include <widegrad/optim/sharding.h>

#include "tests/emu/control.h"

namespace wg::emu {

/// Makes the emulated device a whole H100 that runs nothing. Call it before anything uses CUDA.
void start_dry_runs();

/// The defaults are GPT-2 124M on about half a million tokens per step.
struct DryRunOptions {
  std::string model = "gpt2";  ///< A preset, or a folder with a config.json.
  std::string precision = "bf16-master";
  int64_t seq_len = 1024;
  int64_t batch = 512;  ///< Over all ranks.
  int64_t micro_batch = 64;
  bool recompute = false;
  bool cuda_graph = false;
  /// This process is rank 0, and the others exist on paper: a collective takes the time of a ring with these
  /// links.
  int ranks = 1;
  double link_bytes_per_second = 300e9;
  double hop_seconds = 5e-6;
  optim::Sharding sharding = {};
  bool muon = false;
  bool recompute_activations = false;
  int64_t lora_rank = 0;
  bool autotune = false;  ///< At the roofline every fused candidate wins.
};

/// One step in the steady state.
struct DryRun {
  Counters counters;
  int64_t parameters, peak_bytes, reserved_bytes;
  double model_flops;  ///< Of this rank's share, as MFU counts them.
  double seconds;      ///< On the roofline, with the waits for collectives that the streams' events impose.
  int64_t host_bytes = 0;  ///< Of offloaded state.
  int64_t sent_bytes = 0;  ///< By this rank to its neighbour in the ring.

  WorkCount total(WorkKind kind) const;
};

DryRun dry_run(const DryRunOptions& options);

}  // namespace wg::emu
