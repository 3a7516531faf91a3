#include <atomic>
#include <csignal>
#include <list>
#include <mutex>
#include <system_error>

#include <sys/mman.h>

#include <widegrad/core/file.h>

namespace wg {
namespace {

struct GuardedRange {
  std::byte* begin = nullptr;
  size_t size = 0;
  std::atomic<bool> faulted = false;
};

// The handler may take this lock: it does so only for a fault in the thread's own access to a map, and no
// thread touches a map while it holds the lock.
std::mutex guarded_ranges_mutex;
// Never destroyed, because a map may be a static of its own.
std::list<GuardedRange>* guarded_ranges = nullptr;
struct sigaction earlier_bus_action;

void on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  if (info->si_code > 0) {
    const auto* address = static_cast<const std::byte*>(info->si_addr);
    const std::lock_guard lock(guarded_ranges_mutex);
    for (GuardedRange& range : *guarded_ranges) {
      if (address < range.begin || address >= range.begin + range.size) continue;
      range.faulted = true;
      const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
      if (mmap(range.begin, range.size, PROT_READ, flags, -1, 0) != MAP_FAILED) return;
    }
  }
  // Someone else's fault happens again on return, under the action that was there before.
  sigaction(signal, &earlier_bus_action, nullptr);
  if (info->si_code <= 0) raise(signal);
}

using Guard = std::list<GuardedRange>::iterator;

Guard start_guarding(void* begin, size_t size) {
  const std::lock_guard lock(guarded_ranges_mutex);
  if (guarded_ranges == nullptr) guarded_ranges = new std::list<GuardedRange>;
  if (guarded_ranges->empty()) {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_bus_action);
  }
  const auto guard = guarded_ranges->emplace(guarded_ranges->end());
  guard->begin = static_cast<std::byte*>(begin);
  guard->size = size;
  return guard;
}

void stop_guarding(Guard guard) {
  const std::lock_guard lock(guarded_ranges_mutex);
  guarded_ranges->erase(guard);
  // A handler that the program has installed since then stays.
  struct sigaction now = {};
  if (guarded_ranges->empty() && sigaction(SIGBUS, nullptr, &now) == 0 && now.sa_sigaction == on_bus_error)
    sigaction(SIGBUS, &earlier_bus_action, nullptr);
}

}  // namespace

struct MappedFile::Map {
  explicit Map(const std::filesystem::path& path) : file(path) {
    const Descriptor opened = std::move(file.file_);
    void* address = file.size() == 0
                        ? nullptr
                        : mmap(nullptr, file.size(), PROT_READ, MAP_SHARED, opened.descriptor(), 0);
    WG_ENSURE(address != MAP_FAILED,
              "{}: cannot map its {} bytes: {}; check `ulimit -v` and vm.max_map_count", path.string(),
              file.size(), std::generic_category().message(errno));
    range = start_guarding(address, file.size());
  }

  ~Map() {
    void* const address = range->begin;
    stop_guarding(range);
    if (address != nullptr) munmap(address, file.size());
  }

  InputFile file;
  Guard range;
};

MappedFile::MappedFile(const std::filesystem::path& path) : map_(std::make_shared<Map>(path)) {}

const std::filesystem::path& MappedFile::path() const { return map_->file.path_; }

std::span<const std::byte> MappedFile::bytes() const { return {map_->range->begin, map_->range->size}; }

void MappedFile::require_unchanged() const {
  map_->file.require_unchanged();
  WG_REQUIRE(!map_->range->faulted,
             "{}: became unreadable while in use: it was cut short, or its disk failed", path().string());
}

void MappedFile::release(std::span<const std::byte> part) const {
  if (part.empty()) return;
  // One fault can bring in the cached pages around it, up to a huge page.
  constexpr size_t kHugePage = size_t{2} << 20;
  const GuardedRange& range = *map_->range;
  const auto base = reinterpret_cast<uintptr_t>(range.begin),
             first = reinterpret_cast<uintptr_t>(part.data());
  const uintptr_t begin = std::max(base, first / kHugePage * kHugePage);
  const uintptr_t end = std::min(base + range.size, ((first + part.size() - 1) / kHugePage + 1) * kHugePage);
  madvise(range.begin + (begin - base), end - begin, MADV_DONTNEED);
}

}  // namespace wg
