// What the emulated machine looks like, and what it has been asked to do.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace wg::emu {

/// A field starts from the environment variable named beside it. The product reads the device's properties
/// once, and dry_run must not change while there is device memory.
struct Settings {
  bool dry_run;             ///< WIDEGRAD_EMU_DRY_RUN: check and count work, reserve addresses, run nothing.
  int devices;              ///< WIDEGRAD_EMU_DEVICES, which CUDA_VISIBLE_DEVICES narrows.
  int processors;           ///< WIDEGRAD_EMU_SMS. Few by default, so that grid-stride loops go round.
  int64_t memory_bytes;     ///< WIDEGRAD_EMU_MEMORY
  int64_t timeout_seconds;  ///< WIDEGRAD_EMU_TIMEOUT: a longer wait counts as a hang.
  int architecture;         ///< WIDEGRAD_EMU_ARCH: the compute capability, such as 90.
  /// If not 0, a kernel runs only this many of its last blocks, and new memory is zeros that cost nothing
  /// until they are written. That lets a test reach the far end of a huge tensor.
  uint64_t last_blocks = 0;
};

Settings& settings();

/// Which of the machine's devices is current in this thread, whatever CUDA_VISIBLE_DEVICES calls it.
int physical_device();

/// Per second: what an H100 is taken to sustain in bf16 products, and from memory. fp8 is taken to be twice
/// as fast.
inline constexpr double kRooflineFlops = 700e12, kRooflineBytes = 3.0e12;
/// Per second in each direction, between it and pinned memory: PCIe 5.0 x16.
inline constexpr double kHostLinkBytes = 50e9;
/// Pinned memory of this size or more holds offloaded state. A dry run times its copies, and leaves it
/// untouched.
inline constexpr int64_t kBulkBytes = 1 << 20;

enum class WorkKind : uint8_t { kernel, copy, gemm, library, collective };

struct WorkCount {
  WorkKind kind = WorkKind::kernel;
  int64_t calls = 0;
  int64_t bytes = 0;
  int64_t flops = 0;
  double seconds = 0;  ///< Each call at the roofline.
  int64_t largest_operand_bytes = 0;
};

struct Counters {
  std::map<std::string, WorkCount> work;  ///< By name. A graph's nodes count each time it is launched.
  int64_t allocations = 0;                ///< Of device or pinned memory.
  int64_t host_waits = 0;                 ///< Waits that leave the device with little or nothing to do.
  int64_t covered_waits = 0;              ///< Waits that end with a GEMM or attention still queued.
  int64_t graph_launches = 0;
};

/// The counts since the last call.
Counters take_counters();

}  // namespace wg::emu
