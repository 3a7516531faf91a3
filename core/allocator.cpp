#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <widegrad/core/allocator.h>
#include <widegrad/core/format.h>
#include <widegrad/core/runtime.h>
#include <widegrad/core/storage.h>

namespace wg {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

std::atomic<bool>& caching() {
  static std::atomic<bool> on = std::getenv("WIDEGRAD_NO_CACHE") == nullptr;
  return on;
}

/// Sizes are rounded up to eight steps per doubling, and large ones to 256 KiB. A block serves only its
/// own class, so a loop that repeats its allocations is served from the cache from its second pass on.
int64_t size_class(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8);
  return round_up(bytes, std::clamp(step, kAlignment, kHugePage / 8));
}

// Large blocks are mapped one by one, since aligning them inside malloc's heap leaves gaps that huge pages
// then fill. AddressSanitizer guards only what comes from malloc.
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kSmallestMapped = INT64_MAX;
#else
constexpr int64_t kSmallestMapped = kHugePage / 2;
#endif

std::byte* allocate_host(int64_t bytes) {
  void* data = nullptr;
  if (bytes < kSmallestMapped) {
    return posix_memalign(&data, kAlignment, bytes) == 0 ? static_cast<std::byte*>(data) : nullptr;
  }
  data = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
  std::byte* aligned = static_cast<std::byte*>(data) + skipped;
  if (skipped > 0) munmap(data, skipped);
  munmap(aligned + round_up(bytes, sysconf(_SC_PAGE_SIZE)), kHugePage - skipped);
  madvise(aligned, bytes, MADV_HUGEPAGE);
  return aligned;
}

void release_host(std::byte* data, int64_t bytes) {
  bytes < kSmallestMapped ? std::free(data) : void(munmap(data, bytes));
}

}  // namespace

namespace detail {

/// The cache of one kind of memory: the CPU's, the GPU's, or pinned.
class Pool {
 public:
  static Pool& of(Device device, Block::Kind kind = Block::Kind::ordinary) {
    // Never destroyed: static tensors may outlive any static pool.
    static auto* const pools = new Pool[3]{Pool(false, false), Pool(true, false), Pool(true, true)};
    return pools[device.is_cpu() ? 0 : kind == Block::Kind::ordinary ? 1 : 2];
  }

  void allocate(Block& block, Device device) {
    const std::lock_guard lock(mutex_);
    block.capacity_ = caching() ? size_class(block.bytes_) : block.bytes_;
    const Key key = {block.stream_.native(), block.capacity_};
    block.data_ = take_scratch(key);
    if (block.data_ == nullptr) block.data_ = take_cached(key);
    if (block.data_ == nullptr) block.data_ = allocate_new(block.capacity_, device);
    if (capturing_ != nullptr) reserved_[block.data_] = {capturing_, key, /*scratch=*/!pinned_};
    stats_.live_bytes += block.bytes_;
    stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.live_bytes);
  }

  void free(Block& block) noexcept {
    const std::lock_guard lock(mutex_);
    stats_.live_bytes -= block.bytes_;
    const Key key = {block.stream_.native(), block.capacity_};
    if (capturing_ == nullptr && !reserved_.contains(block.data_)) {
      return recycle(block.data_, key, block.other_streams_);
    }
    Reserved& reserved = reserved_.try_emplace(block.data_, Reserved{capturing_, key}).first->second;
    reserved.free = true;
    reserved.other_streams = std::move(block.other_streams_);
    reserved.scratch = reserved.scratch && reserved.other_streams.empty();
  }

  /// Blocks belong to `graph` from now on, or to no graph if it is null.
  void reserve_for(const Stream* graph) {
    const std::lock_guard lock(mutex_);
    WG_REQUIRE(graph == nullptr || capturing_ == nullptr, "a CUDA graph is already being recorded");
    capturing_ = graph;
  }

  void end_reservation(const Stream* graph) {
    const std::lock_guard lock(mutex_);
    for (auto& [data, reserved] : reserved_) {
      if (reserved.graph != graph || !reserved.free) continue;
      if (reserved.key.first != graph->native()) reserved.other_streams.push_back(*graph);
      recycle(data, reserved.key, reserved.other_streams);
    }
    std::erase_if(reserved_, [&](const auto& entry) { return entry.second.graph == graph; });
  }

  void empty() {
    const std::lock_guard lock(mutex_);
    release_cache();
  }

  MemoryStats stats(bool reset_peak) {
    const std::lock_guard lock(mutex_);
    if (reset_peak) stats_.peak_bytes = stats_.live_bytes;
    return stats_;
  }

 private:
  using Key = std::pair<CUstream_st*, int64_t>;
  struct Cached {
    std::byte* data;
    std::vector<Event> uses;  // by other streams
  };

  /// A block that a graph's launches may touch. A graph is known by the address of its copy of its stream.
  struct Reserved {
    const Stream* graph;
    Key key;
    bool scratch = false;  // once free, it may serve again within the capture
    bool free = false;
    std::vector<Stream> other_streams;
  };

  Pool(bool gpu, bool pinned) : gpu_(gpu), pinned_(pinned) {}

  void recycle(std::byte* data, const Key& key, const std::vector<Stream>& other_streams) noexcept {
    if (!caching()) return release(data, key.second);
    try {
      Cached cached{data, std::vector<Event>(other_streams.size())};
      for (size_t i = 0; i < cached.uses.size(); ++i) cached.uses[i].record(other_streams[i]);
      cache_[key].push_back(std::move(cached));
    } catch (const std::exception&) {
      // The device has failed or is shutting down, so the block cannot be reused safely.
      release(data, key.second);
    }
  }

  std::byte* take_scratch(const Key& key) {
    if (capturing_ == nullptr) return nullptr;
    for (const auto& [data, reserved] : reserved_) {
      if (reserved.graph == capturing_ && reserved.scratch && reserved.free && reserved.key == key)
        return data;
    }
    return nullptr;
  }

  std::byte* take_cached(const Key& key) {
    const auto found = cache_.find(key);
    if (found == cache_.end()) return nullptr;
    std::vector<Cached>& blocks = found->second;
    // The newest block is the likeliest to be in the processor's cache still.
    const auto idle = std::find_if(blocks.rbegin(), blocks.rend(), [](const Cached& cached) {
      return std::ranges::all_of(cached.uses, &Event::done);
    });
    if (idle == blocks.rend()) return nullptr;
    std::byte* data = idle->data;
    blocks.erase(std::next(idle).base());
    return data;
  }

  std::byte* allocate_new(int64_t bytes, Device device) {
    // The kernel overcommits instead of refusing, so the CPU's cache has to bound itself.
    if (!gpu_ && stats_.reserved_bytes > 2 * stats_.peak_bytes + 128 * kHugePage) release_cache();
    std::byte* data = ask_system(bytes, device);
    // Releasing waits for the device, which would ruin a capture.
    if (data == nullptr && capturing_ == nullptr) {
      release_cache();
      data = ask_system(bytes, device);
    }
    if (data == nullptr) throw OutOfMemory(describe_shortage(bytes, pinned_ ? Device::cpu() : device));
    stats_.reserved_bytes += bytes;
    ++stats_.system_allocations;
    return data;
  }

  std::string describe_shortage(int64_t bytes, Device home) const {
    const int64_t total = device_info(home).memory_bytes, elsewhere = total - stats_.reserved_bytes - bytes;
    std::string message = fmt::format(
        "out of {}memory on {}: {} more is needed, and tensors hold {} of its {}", pinned_ ? "pinned " : "",
        home, format_bytes(bytes), format_bytes(stats_.live_bytes), format_bytes(total));
    // The driver and NVIDIA's libraries always take a little.
    if (home.is_cuda() && elsewhere > total / 8) {
      message += fmt::format("; something else holds over {}, so see which programs nvidia-smi lists there",
                             format_bytes(elsewhere));
    }
    return message;
  }

  std::byte* ask_system(int64_t bytes, Device device) const {
    if (gpu_) return gpu_runtime(device).allocate(bytes, pinned_);
    if (stats_.reserved_bytes + bytes > device_info(device).memory_bytes) return nullptr;
    return allocate_host(bytes);
  }

  void release(std::byte* data, int64_t bytes) {
    gpu_ ? gpu_runtime().release(data, pinned_) : release_host(data, bytes);
    stats_.reserved_bytes -= bytes;
  }

  void release_cache() {
    for (const auto& [key, blocks] : cache_) {
      for (const Cached& cached : blocks) release(cached.data, key.second);
    }
    cache_.clear();
    if (!gpu_) malloc_trim(0);
  }

  const bool gpu_, pinned_;
  std::mutex mutex_;
  std::map<Key, std::vector<Cached>> cache_;
  std::map<std::byte*, Reserved> reserved_;
  const Stream* capturing_ = nullptr;
  MemoryStats stats_;
};

Block::Block(int64_t bytes, Device device, Kind kind) : pool_(&Pool::of(device, kind)), bytes_(bytes) {
  // The host writes pinned memory in no stream's order, so every stream that uses it counts as another one.
  if (kind == Kind::ordinary) stream_ = Stream::current(device);
  if (bytes > 0) pool_->allocate(*this, device);
}

Block::~Block() {
  if (data_ != nullptr) pool_->free(*this);
}

void Block::record_stream(Stream stream) {
  if (stream.native() == nullptr || stream == stream_ || pool_ == &Pool::of(Device::cpu())) return;
  if (std::ranges::find(other_streams_, stream) == other_streams_.end()) other_streams_.push_back(stream);
}

std::shared_ptr<void> reserve_memory(Stream stream, const std::function<void()>& capture) {
  const std::array pools = {&Pool::of(stream.device()), &Pool::of(stream.device(), Block::Kind::pinned)};
  const auto reserve_for = [&](const Stream* graph) {
    for (Pool* pool : pools) pool->reserve_for(graph);
  };
  std::shared_ptr<Stream> graph(new Stream(stream), [pools](const Stream* ended) {
    for (Pool* pool : pools) pool->end_reservation(ended);
    delete ended;
  });
  reserve_for(graph.get());
  try {
    capture();
  } catch (...) {
    reserve_for(nullptr);
    throw;
  }
  reserve_for(nullptr);
  return graph;
}

}  // namespace detail

using detail::Block;
using detail::Pool;

MemoryStats memory_stats(Device device) { return Pool::of(device).stats(false); }
void reset_peak_memory(Device device) { Pool::of(device).stats(true); }

void empty_cache(Device device) {
  Pool::of(device).empty();
  if (device.is_cuda()) Pool::of(device, Block::Kind::pinned).empty();
}

void set_memory_caching(bool on) {
  caching() = on;
  if (on) return;
  empty_cache(Device::cpu());
  empty_cache(Device::cuda());
}

}  // namespace wg
