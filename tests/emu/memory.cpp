#include "tests/emu/memory.h"

#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <mutex>

#include <sys/mman.h>
#include <unistd.h>

#include "tests/emu/executor.h"
#include "tests/emu/runtime.h"
#include "tests/emu/sanitizers.h"

namespace wg::emu {
namespace {

constexpr size_t kGuardBytes = 1 << 20, kLargestPage = 64 << 10;
constexpr int kReserveOnly = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

/// The allocation ends as close to the end of its pages as its alignment allows. Canaries fill the rest.
struct Mapping : Allocation {
  std::byte *pages, *pages_end;
  bool backed;
};

struct Heap {
  std::mutex mutex;
  std::map<const std::byte*, Mapping> mappings;  // by the address of the leading guard
  size_t device_bytes = 0;
};

// Never destroyed, because the product's static objects may free memory at exit.
Heap& heap() {
  static Heap& instance = *new Heap;
  return instance;
}

/// Negative where the CPU or the kernel has no protection keys.
int protection_key() {
  static const int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  return key;
}

/// NaN in all three float formats. In fp32 and bf16 it signals, so that even adding to it changes its bits.
const std::byte* canary_for(const std::byte* address) {
  static const auto pattern = [] {
    std::array<uint16_t, kLargestPage / 2 + 1> words;
    words.fill(0x7fa5);
    return words;
  }();
  return reinterpret_cast<const std::byte*>(pattern.data()) + reinterpret_cast<uintptr_t>(address) % 2;
}

template <class F>
void for_each_margin(const Mapping& mapping, F visit) {
  if (!mapping.backed) return;
  visit(mapping.pages, mapping.data - mapping.pages, "before");
  visit(mapping.data + mapping.bytes, mapping.pages_end - mapping.data - mapping.bytes, "after");
}

void check_margins(const Mapping& mapping, const char* writer) {
  if (under_asan()) return;  // The margins are poisoned instead, which catches reads as well.
  const DeviceAccess access;
  for_each_margin(mapping, [&](const std::byte* margin, size_t bytes, const char* side) {
    WG_EMU_REQUIRE(std::memcmp(margin, canary_for(margin), bytes) == 0,
                   "overrun: %s wrote just %s an allocation of %zu bytes", writer, side, mapping.bytes);
  });
}

/// The mapping whose pages or guards hold `pointer`.
const Mapping* find_mapping(const void* pointer) {
  const auto* address = static_cast<const std::byte*>(pointer);
  auto after = heap().mappings.upper_bound(address);
  if (after == heap().mappings.begin()) return nullptr;
  const Mapping& mapping = (--after)->second;
  return address < mapping.pages_end + kGuardBytes ? &mapping : nullptr;
}

struct sigaction earlier_actions[NSIG];

/// Explains the fault if it is ours, and leaves the earlier handler to deal with its recurrence.
void explain_fault(int signal, siginfo_t* info, void* /*context*/) {
  const char* thread = running_thread();
  if (const Mapping* mapping = signal == SIGSEGV ? find_mapping(info->si_addr) : nullptr) {
    const ptrdiff_t offset = static_cast<std::byte*>(info->si_addr) - mapping->data;
    const bool inside = offset >= 0 && static_cast<size_t>(offset) < mapping->bytes;
    std::fprintf(stderr, "emulated CUDA: %s%s at byte %td of an allocation of %zu bytes\n", thread,
                 inside ? "host code touched device memory" : "overrun: access", offset, mapping->bytes);
  } else if (*thread != '\0') {
    // Kernels are compiled to trap on a misaligned access, as a GPU does.
    std::fprintf(stderr, "emulated CUDA: %s%s\n", thread,
                 signal == SIGSEGV ? "access outside every live allocation" : "misaligned access");
  }
  sigaction(signal, &earlier_actions[signal], nullptr);
}

void install_fault_handlers() {
  struct sigaction action = {};
  action.sa_sigaction = explain_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int signal : {SIGSEGV, SIGILL, SIGTRAP}) sigaction(signal, &action, &earlier_actions[signal]);
}

size_t padded_size(size_t bytes, size_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

bool back_with_memory(const Mapping& mapping) {
  const size_t bytes = mapping.pages_end - mapping.pages;
  const int key = mapping.space == Space::device ? protection_key() : -1;
  if (pkey_mprotect(mapping.pages, bytes, PROT_READ | PROT_WRITE, key) != 0) return false;
  const DeviceAccess access;
  const bool untouched = settings().last_blocks != 0 || (settings().dry_run && mapping.bytes >= kBulkBytes);
  if (!untouched) std::memset(mapping.data, 0xff, mapping.bytes);
  for_each_margin(mapping, [](std::byte* margin, size_t margin_bytes, const char* /*side*/) {
    std::memcpy(margin, canary_for(margin), margin_bytes);
    if (under_asan()) __asan_poison_memory_region(margin, margin_bytes);
  });
  return true;
}

}  // namespace

void* allocate(size_t bytes, Space space) {
  static std::once_flag handlers;
  std::call_once(handlers, install_fault_handlers);
  const std::lock_guard lock(heap().mutex);
  const size_t used = space == Space::device ? heap().device_bytes : 0;
  const auto limit = static_cast<size_t>(settings().memory_bytes);
  if (space != Space::shared && (bytes > limit || used + bytes > limit)) return nullptr;

  const size_t page_bytes = padded_size(bytes, getpagesize());
  void* reserved = mmap(nullptr, page_bytes + 2 * kGuardBytes, PROT_NONE, kReserveOnly, -1, 0);
  if (reserved == MAP_FAILED) return nullptr;
  std::byte* pages = static_cast<std::byte*>(reserved) + kGuardBytes;
  std::byte* data = pages + page_bytes - padded_size(bytes, space == Space::shared ? 16 : 256);
  const bool backed = space != Space::device || !settings().dry_run;
  const Mapping mapping = {{data, bytes, space, current_device()}, pages, pages + page_bytes, backed};
  if (backed && !back_with_memory(mapping)) {
    munmap(reserved, page_bytes + 2 * kGuardBytes);
    return nullptr;
  }
  heap().mappings.emplace(pages - kGuardBytes, mapping);
  if (space == Space::device) heap().device_bytes += bytes;
  return data;
}

void deallocate(void* data) {
  const std::lock_guard lock(heap().mutex);
  const Mapping mapping = *find_mapping(data);
  check_margins(mapping, "something");
  for_each_margin(mapping, [](const std::byte* margin, size_t bytes, const char* /*side*/) {
    if (under_asan()) __asan_unpoison_memory_region(margin, bytes);
  });
  // The addresses stay reserved, so that a stale pointer faults.
  static_cast<void>(
      mmap(mapping.pages, mapping.pages_end - mapping.pages, PROT_NONE, kReserveOnly | MAP_FIXED, -1, 0));
  if (mapping.space == Space::device) heap().device_bytes -= mapping.bytes;
  heap().mappings.erase(mapping.pages - kGuardBytes);
}

size_t device_bytes_in_use() {
  const std::lock_guard lock(heap().mutex);
  return heap().device_bytes;
}

std::optional<Allocation> find_allocation(const void* pointer) {
  const std::lock_guard lock(heap().mutex);
  const Mapping* mapping = find_mapping(pointer);
  if (mapping == nullptr || pointer < mapping->data || pointer > mapping->data + mapping->bytes) return {};
  return static_cast<const Allocation&>(*mapping);
}

void check_canaries(const void* pointer, const char* writer) {
  const std::lock_guard lock(heap().mutex);
  if (const Mapping* mapping = find_mapping(pointer)) check_margins(*mapping, writer);
}

bool device_memory_is_protected() { return protection_key() >= 0; }

DeviceAccess::DeviceAccess() {
  if (!device_memory_is_protected()) return;
  previous_rights_ = pkey_get(protection_key());
  pkey_set(protection_key(), 0);
}

DeviceAccess::~DeviceAccess() {
  if (device_memory_is_protected()) pkey_set(protection_key(), previous_rights_);
}

}  // namespace wg::emu
