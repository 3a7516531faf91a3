// Where tensors live, and what this machine has.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

#include <widegrad/core/error.h>

namespace wg {

/// The CPU or a GPU. A process uses one GPU at most: data parallelism runs one process per device.
class Device {
 public:
  constexpr Device() = default;
  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) {
    WG_REQUIRE(index >= 0, "a GPU's index cannot be {}", index);
    return Device(index);
  }

  constexpr bool is_cpu() const { return index_ < 0; }
  constexpr bool is_cuda() const { return index_ >= 0; }
  /// The CUDA device ordinal; -1 for the CPU.
  constexpr int index() const { return index_; }
  constexpr bool operator==(const Device&) const = default;

 private:
  constexpr explicit Device(int index) : index_(index) {}
  int index_ = -1;
};

struct DeviceInfo {
  std::string name;
  int64_t memory_bytes = 0;
  int processors = 0;          ///< Usable cores, or streaming multiprocessors.
  int compute_capability = 0;  ///< 90 for sm_90; 0 on the CPU.
  std::string bus_id;          ///< Tells physical GPUs apart, whatever CUDA_VISIBLE_DEVICES says.
};

const DeviceInfo& device_info(Device device);

/// The most that one process can have on `device`, where `sharers` processes use the same memory.
int64_t usable_memory(Device device, int sharers = 1);

/// What is left for tensors there now, with what this process's allocator holds already.
int64_t free_memory(Device device, int sharers = 1);

/// Usable GPUs. 0 when there is no driver or card, or in a CPU-only build.
int cuda_device_count();

/// Why cuda_device_count() is 0, with the fix. Empty when it is not.
std::string cuda_unavailable_reason();

/// Resolves "auto", "cpu", "cuda" or "cuda:N". Without N, a process takes GPU `local_rank`, or the only one
/// it can see when its launcher hides the others. Refuses "cuda" with the reason when there is no usable GPU.
Device select_device(std::string_view name = "auto", int local_rank = 0);

/// Threads that CPU kernels use. The default is OpenMP's: OMP_NUM_THREADS, or every usable core.
int num_threads();
void set_num_threads(int threads);

/// Asks for results that repeat bit for bit. Only cuDNN's attention backward needs telling, at a cost in
/// memory; every other kernel always repeats on the same hardware and thread count.
void set_deterministic(bool on);
bool deterministic();

std::string to_string(Device device);
std::ostream& operator<<(std::ostream& out, Device device);

}  // namespace wg

template <>
struct fmt::formatter<wg::Device> : wg::detail::FormatAsString<wg::Device> {};
