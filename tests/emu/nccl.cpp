// The double of NCCL, for blocking communicators with one process per rank. As on a GPU, a collective whose
// peer is lost stays on its stream until the communicator is aborted, and as with older drivers, an abort
// then waits for the peers. In a dry run there are no peers.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#include <nccl.h>

#include <widegrad/core/dtype.h>

#include "tests/emu/exchange.h"
#include "tests/emu/queue.h"

namespace wg::emu {
namespace {

/// Queued collectives and graphs keep this alive. The queues' lock guards `exchange`.
struct NcclGroup {
  int rank, size;
  std::unique_ptr<Exchange> exchange;  // null once the communicator is closed
  std::atomic<bool> peer_lost = false;
};

}  // namespace
}  // namespace wg::emu

struct ncclComm {
  std::shared_ptr<wg::emu::NcclGroup> group;
  int device;
  bool finalized = false;
  std::atomic<bool> closing = false;
  std::thread helper;
  std::shared_ptr<void> held_by_graphs = std::make_shared<char>();
};

namespace wg::emu {
namespace {

constexpr std::chrono::microseconds kNcclPollInterval{500};

std::atomic<const char*> last_nccl_error = "";

ncclResult_t nccl_failure(ncclResult_t status, const char* reason) {
  last_nccl_error = reason;
  return status;
}

DType element_type(ncclDataType_t type) {
  if (type == ncclFloat32) return DType::fp32;
  if (type == ncclBfloat16) return DType::bf16;
  if (type == ncclFloat16) return DType::fp16;
  if (type == ncclFloat64) return DType::fp64;
  if (type == ncclInt64) return DType::int64;
  if (type == ncclInt32) return DType::int32;
  WG_EMU_REQUIRE(type == ncclUint8, "NCCL: data type %d is not emulated", type);
  return DType::uint8;
}

/// Rounds to T at every addition, as NCCL's rings and trees do.
template <class T>
void sum_slots(const NcclGroup& group, size_t from, size_t bytes, std::byte* out) {
  using Wide = std::conditional_t<std::is_class_v<T>, float, T>;
  auto* sums = reinterpret_cast<T*>(out);
  std::memcpy(sums, group.exchange->slot(0) + from, bytes);
  for (int r = 1; r < group.size; ++r) {
    const auto* terms = reinterpret_cast<const T*>(group.exchange->slot(r) + from);
    for (size_t i = 0; i < bytes / sizeof(T); ++i) {
      sums[i] = convert<T>(convert<Wide>(sums[i]) + convert<Wide>(terms[i]));
    }
  }
}

enum class Pattern : uint8_t { all_reduce, reduce_scatter, all_gather, broadcast };

/// Each round carries one slot's worth of every rank's send buffer.
struct Transfer {
  std::shared_ptr<NcclGroup> group;
  Pattern pattern;
  Signature signature;
  DType dtype;
  const std::byte* send;
  std::byte* receive;
  size_t send_bytes, receive_bytes;
  int root;
  std::shared_ptr<void> graph_hold;
  size_t offset = 0;
  bool published = false;

  bool sends() const { return pattern != Pattern::broadcast || group->rank == root; }

  bool operator()() {
    for (; group->exchange != nullptr && offset < send_bytes; published = false) {
      const size_t bytes = std::min(Exchange::kSlotBytes, send_bytes - offset);
      if (!published) group->exchange->publish(signature, send + offset, sends() ? bytes : 0);
      published = true;
      if (!group->exchange->round_complete()) return false;
      collect(bytes);
      offset += bytes;
    }
    return true;
  }

  void collect(size_t bytes) const {
    if (pattern == Pattern::broadcast) {
      std::memcpy(receive + offset, group->exchange->slot(root), bytes);
    } else if (pattern == Pattern::all_gather) {
      for (int r = 0; r < group->size; ++r) {
        std::memcpy(receive + r * send_bytes + offset, group->exchange->slot(r), bytes);
      }
    } else {
      const size_t first = pattern == Pattern::reduce_scatter ? group->rank * receive_bytes : 0;
      const size_t begin = std::max(first, offset), end = std::min(first + receive_bytes, offset + bytes);
      if (begin >= end) return;
      visit_dtype(dtype, [&]<class T>(T) {
        sum_slots<T>(*group, begin - offset, end - begin, receive + (begin - first));
      });
    }
  }
};

/// Buffers that overlap have to be in NCCL's in-place layout: the smaller is this rank's part of the larger.
void check_in_place(const Transfer& t, const char* name) {
  if (!t.sends() || t.send + t.send_bytes <= t.receive || t.receive + t.receive_bytes <= t.send) return;
  const ptrdiff_t offset = t.pattern == Pattern::all_gather ? t.send - t.receive : t.receive - t.send;
  const size_t expected =
      t.send_bytes == t.receive_bytes ? 0 : t.group->rank * std::min(t.send_bytes, t.receive_bytes);
  WG_EMU_REQUIRE(offset == static_cast<ptrdiff_t>(expected),
                 "%s: in place, rank %d's buffers have to be %zu bytes apart, and are %td", name,
                 t.group->rank, expected, offset);
}

ncclResult_t queue_collective(const char* name, Pattern pattern, const void* send, void* receive,
                              size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm,
                              cudaStream_t stream) {
  WG_EMU_REQUIRE(comm != nullptr && !comm->finalized, "%s: the communicator is null or finalized", name);
  WG_EMU_REQUIRE(comm->device == current_device(), "%s: the communicator belongs to another device", name);
  WG_EMU_REQUIRE(op == ncclSum, "%s: only ncclSum is allowed; ncclAvg is biased in bf16", name);
  const int size = comm->group->size;
  if (root < 0 || root >= size) return nccl_failure(ncclInvalidArgument, "the root is not a rank");
  const DType dtype = element_type(type);
  const size_t bytes = count * size_of(dtype);
  Transfer transfer = {.group = comm->group,
                       .pattern = pattern,
                       .dtype = dtype,
                       .send = static_cast<const std::byte*>(send),
                       .receive = static_cast<std::byte*>(receive),
                       .send_bytes = pattern == Pattern::reduce_scatter ? bytes * size : bytes,
                       .receive_bytes = pattern == Pattern::all_gather ? bytes * size : bytes,
                       .root = root};
  std::snprintf(transfer.signature.data(), transfer.signature.size(), "%s(count %zu, type %d, root %d)", name,
                count, type, root);
  check_in_place(transfer, name);
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(stream, &capture);
  if (capture != cudaStreamCaptureStatusNone) transfer.graph_hold = comm->held_by_graphs;
  if (transfer.sends()) note_operand(send, static_cast<int64_t>(transfer.send_bytes), 0);
  note_operand(receive, static_cast<int64_t>(transfer.receive_bytes),
               static_cast<int64_t>(std::max(transfer.send_bytes, transfer.receive_bytes)));
  submit(stream, make_operation(name, WorkKind::collective, transfer));
  return ncclSuccess;
}

/// Stands in for the GPU, which makes progress whatever the host is doing.
void help_peers(ncclComm& comm) {
  for (NcclGroup& group = *comm.group; !comm.closing; std::this_thread::sleep_for(4 * kNcclPollInterval)) {
    if (group.exchange->awaited()) advance_collective();
    if (group.exchange->lost_rank() >= 0) group.peer_lost = true;
  }
}

ncclResult_t close_communicator(ncclComm_t comm, bool waits_for_peers) {
  if (comm == nullptr) return ncclSuccess;
  comm->closing = true;
  if (comm->helper.joinable()) comm->helper.join();
  QueueLock lock = lock_queues();
  const std::unique_ptr<Exchange> exchange = std::move(comm->group->exchange);
  if (comm->held_by_graphs.use_count() > 1) wait_for(everything(), lock);  // launches hold it too
  WG_EMU_REQUIRE(comm->held_by_graphs.use_count() == 1,
                 "hang: NCCL closes a communicator only after every graph that uses it is destroyed");
  delete comm;
  lock.unlock();
  while (waits_for_peers && exchange && !exchange->all_closing())
    std::this_thread::sleep_for(kNcclPollInterval);
  return ncclSuccess;
}

bool is_off(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "0";
}

void finish_collectives() {
  QueueLock lock = lock_queues();
  wait_for(everything(), lock);
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_nccl_error; }

const char* ncclGetErrorString(ncclResult_t status) {
  if (status == ncclSuccess) return "no error";
  if (status == ncclRemoteError) return "a remote process has exited";
  return status == ncclSystemError ? "system error" : "invalid usage";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const ExchangeId exchange = Exchange::create();
  *id = {};
  std::memcpy(id->internal, &exchange, sizeof exchange);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  if (rank < 0 || rank >= size) return nccl_failure(ncclInvalidArgument, "the rank is out of range");
  WG_EMU_REQUIRE(!is_off("NCCL_COMM_BLOCKING"),
                 "NCCL: with NCCL_COMM_BLOCKING=0, calls return ncclInProgress");
  WG_EMU_REQUIRE(
      !is_off("NCCL_GRAPH_MIXING_SUPPORT"),
      "NCCL: with NCCL_GRAPH_MIXING_SUPPORT=0, no collective may follow a graph that is still running");
  const auto group = std::make_shared<NcclGroup>();
  group->rank = rank;
  group->size = size;
  if (!settings().dry_run) {
    ExchangeId exchange = {};
    std::memcpy(&exchange, id.internal, sizeof exchange);
    const char* host = std::getenv("NCCL_HOSTID");
    WG_EMU_REQUIRE(host == nullptr || is_off("NCCL_MNNVL_ENABLE"),
                   "NCCL: ranks that pose as machines need NCCL_MNNVL_ENABLE=0");
    const char* network = std::getenv("NCCL_NET");
    WG_EMU_REQUIRE(host == nullptr || (network != nullptr && std::string_view(network) == "Socket"),
                   "NCCL: ranks that pose as machines need NCCL_NET=Socket, or they would try InfiniBand");
    const uint64_t gpu = std::hash<std::string_view>()(host == nullptr ? "" : host) + physical_device();
    group->exchange = std::make_unique<Exchange>(exchange, rank, size, gpu);
    if (!group->exchange->open()) return nccl_failure(ncclSystemError, "the maker of the unique id has gone");
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(settings().timeout_seconds);
    for (; !group->exchange->all_joined(); std::this_thread::sleep_for(kNcclPollInterval)) {
      WG_EMU_REQUIRE(std::chrono::steady_clock::now() < deadline,
                     "hang: a rank never calls ncclCommInitRank");
    }
    if (group->exchange->device_used_twice()) return nccl_failure(ncclInvalidUsage, "Duplicate GPU detected");
  }
  *comm = new ncclComm{group, current_device()};
  if (group->exchange) (*comm)->helper = std::thread(help_peers, std::ref(**comm));
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* status) {
  *status =
      comm->group->peer_lost ? nccl_failure(ncclRemoteError, "a rank left before a collective") : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  finish_collectives();
  comm->finalized = true;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return close_communicator(comm, true); }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  finish_collectives();
  return close_communicator(comm, false);
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return queue_collective(__func__, Pattern::all_reduce, send, receive, count, type, op, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return queue_collective(__func__, Pattern::reduce_scatter, send, receive, count, type, op, 0, comm, stream);
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return queue_collective(__func__, Pattern::all_gather, send, receive, count, type, ncclSum, 0, comm,
                          stream);
}

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return queue_collective(__func__, Pattern::broadcast, send, receive, count, type, ncclSum, root, comm,
                          stream);
}

}  // extern "C"
}  // namespace wg::emu
