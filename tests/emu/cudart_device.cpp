// The double of cudart: devices, their properties, and errors. Every device looks like an H100.
#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "tests/emu/executor.h"
#include "tests/emu/runtime.h"

namespace wg::emu {
namespace {

constexpr int kDefaultSharedBytes = 48 << 10, kOptInSharedBytes = 227 << 10, kThreadsPerProcessor = 2048;

thread_local int selected_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

std::mutex opt_in_mutex;
std::map<const void*, size_t> opted_in_bytes;

int64_t setting(const char* name, int64_t fallback) {
  const char* text = std::getenv(name);
  if (text == nullptr) return fallback;
  char* end = nullptr;
  const int64_t value = std::strtoll(text, &end, 10);
  WG_EMU_REQUIRE(end != text && *end == '\0' && value >= 0, "%s is \"%s\", not a whole number", name, text);
  return value;
}

/// As in CUDA, the list ends at the first entry that names no device.
std::vector<int> visible_devices() {
  std::vector<int> visible;
  const char* text = std::getenv("CUDA_VISIBLE_DEVICES");
  if (text == nullptr) {
    for (int device = 0; device < settings().devices; ++device) visible.push_back(device);
    return visible;
  }
  for (char* end = nullptr;; text = end + 1) {
    const int64_t device = std::strtol(text, &end, 10);
    if (end == text || device < 0 || device >= settings().devices) return visible;
    visible.push_back(static_cast<int>(device));
    if (*end != ',') return visible;
  }
}

cudaError_t check_ordinal(int device) {
  const auto count = static_cast<int>(visible_devices().size());
  if (count == 0) return failure(cudaErrorNoDevice);
  return device >= 0 && device < count ? cudaSuccess : failure(cudaErrorInvalidDevice);
}

struct ErrorText {
  const char *name, *meaning;
};

ErrorText error_text(cudaError_t status) {
#define WG_EMU_ERROR(code, meaning) \
  if (status == (code)) return {#code, meaning}
  WG_EMU_ERROR(cudaSuccess, "no error");
  WG_EMU_ERROR(cudaErrorInvalidValue, "invalid argument");
  WG_EMU_ERROR(cudaErrorMemoryAllocation, "out of memory");
  WG_EMU_ERROR(cudaErrorNoDevice, "no emulated device is visible");
  WG_EMU_ERROR(cudaErrorInvalidDevice, "invalid device ordinal");
  WG_EMU_ERROR(cudaErrorNotReady, "the work has not finished");
  WG_EMU_ERROR(cudaErrorIllegalState, "the stream's capture state does not allow this");
  WG_EMU_ERROR(cudaErrorStreamCaptureUnsupported, "not allowed while a stream is being captured");
  WG_EMU_ERROR(cudaErrorStreamCaptureInvalidated, "an earlier error spoiled the capture");
  WG_EMU_ERROR(cudaErrorStreamCaptureMerge, "this would merge two captures");
  WG_EMU_ERROR(cudaErrorStreamCaptureUnmatched, "the capture began on another stream");
  WG_EMU_ERROR(cudaErrorStreamCaptureUnjoined, "a stream did not rejoin the capture");
  WG_EMU_ERROR(cudaErrorStreamCaptureIsolation, "captured work cannot wait for uncaptured work");
  WG_EMU_ERROR(cudaErrorCapturedEvent, "the event was last recorded during a capture");
  WG_EMU_ERROR(cudaErrorStreamCaptureWrongThread, "the capture began on another thread");
#undef WG_EMU_ERROR
  return {"cudaErrorUnknown", "unknown error"};
}

}  // namespace

Settings& settings() {
  static Settings values = {.dry_run = setting("WIDEGRAD_EMU_DRY_RUN", 0) != 0,
                            .devices = static_cast<int>(setting("WIDEGRAD_EMU_DEVICES", 8)),
                            .processors = static_cast<int>(setting("WIDEGRAD_EMU_SMS", 2)),
                            .memory_bytes = setting("WIDEGRAD_EMU_MEMORY", int64_t{4} << 30),
                            .timeout_seconds = setting("WIDEGRAD_EMU_TIMEOUT", 300),
                            .architecture = static_cast<int>(setting("WIDEGRAD_EMU_ARCH", 90))};
  return values;
}

void violation(const char* format, ...) {
  char message[1024];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  std::fflush(stdout);
  std::fprintf(stderr, "emulated CUDA: %s%s\n", running_thread(), message);
  std::abort();
}

int current_device() { return selected_device; }
int physical_device() { return visible_devices().at(selected_device); }
cudaError_t failure(cudaError_t status) { return last_error = status; }

size_t shared_memory_limit(const void* kernel) {
  const std::lock_guard lock(opt_in_mutex);
  const auto found = opted_in_bytes.find(kernel);
  return found == opted_in_bytes.end() ? kDefaultSharedBytes : found->second;
}

// C linkage makes these the functions that the real header declares.
extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t status) { return error_text(status).name; }
const char* cudaGetErrorString(cudaError_t status) { return error_text(status).meaning; }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  // The real call leaves the count unwritten when it fails.
  if (const cudaError_t status = check_ordinal(0)) return status;
  *count = static_cast<int>(visible_devices().size());
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (const cudaError_t status = check_ordinal(device)) return status;
  selected_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = selected_device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (const cudaError_t status = check_ordinal(device)) return status;
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "Emulated %s",
                settings().architecture == 90 ? "H100" : "GPU");
  properties->major = settings().architecture / 10;
  properties->minor = settings().architecture % 10;
  properties->totalGlobalMem = settings().memory_bytes;
  properties->multiProcessorCount = settings().processors;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = kMaxBlockThreads;
  properties->maxThreadsPerMultiProcessor = kThreadsPerProcessor;
  properties->sharedMemPerBlock = kDefaultSharedBytes;
  properties->sharedMemPerBlockOptin = kOptInSharedBytes;
  properties->l2CacheSize = 50 << 20;
  properties->pciBusID = visible_devices()[device] + 1;
  properties->uuid.bytes[0] = static_cast<char>(properties->pciBusID);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  if (const cudaError_t status = check_ordinal(device)) return status;
  std::snprintf(id, length, "0000:%02X:00.0", visible_devices()[device] + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  WG_EMU_REQUIRE(attribute == cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                 "cudaDeviceGetAttribute: attribute %d is not emulated", attribute);
  *value = kOptInSharedBytes + 1024;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  WG_EMU_REQUIRE(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize,
                 "cudaFuncSetAttribute: attribute %d is not emulated", attribute);
  if (value < 0 || value > kOptInSharedBytes) return failure(cudaErrorInvalidValue);
  const std::lock_guard lock(opt_in_mutex);
  opted_in_bytes[kernel] = value;
  return cudaSuccess;
}

}  // extern "C"
}  // namespace wg::emu
