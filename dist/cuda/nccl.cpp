// Collectives between GPUs: one NCCL communicator on one stream, which events join to the caller's streams.
#include <atomic>
#include <cstdlib>
#include <future>

#include <nccl.h>

#include <widegrad/core/cuda/check.h>
#include <widegrad/core/log.h>
#include <widegrad/dist/backends.h>
#include <widegrad/dist/cuda/watchdog.h>
#include <widegrad/dist/launch.h>

namespace wg::dist {
namespace {

std::string nccl_error_text(ncclResult_t status) {
  return fmt::format("{} ({})", ncclGetErrorString(status), ncclGetLastError(nullptr));
}

ncclDataType_t nccl_type(DType dtype) {
  switch (dtype) {
    case DType::fp32:
      return ncclFloat32;
    case DType::bf16:
      return ncclBfloat16;
    case DType::fp16:
      return ncclFloat16;
    case DType::fp64:
      return ncclFloat64;
    case DType::int64:
      return ncclInt64;
    case DType::int32:
      return ncclInt32;
    case DType::uint8:
      return ncclUint8;
    case DType::int8:
    case DType::int16:
      break;
  }
  wg::detail::refuse_dtype("NCCL", dtype);
}

/// Keeps a collective's memory from being reused while NCCL's stream is at work on it.
struct InFlight : wg::detail::Scoped {
  InFlight(Tensor buffer, Stream on) : tensor(std::move(buffer)), stream(on) {}
  ~InFlight() {
    if (tensor.defined()) tensor.record_stream(stream);
  }

  void wait() {
    Stream::current(stream.device()).wait(done);
    tensor = {};  // whatever reuses the memory on this stream now comes after the collective
  }

  Tensor tensor;
  Stream stream;
  Event done;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::unique_ptr<Roster> roster, Device device)
      : Communicator(roster->rank(), roster->size(), device),
        roster_(std::move(roster)),
        stream_(Stream::create(device, Stream::Priority::high)),
        watchdog_(*roster_, device, [this] { return asynchronous_error(); }) {
    ncclUniqueId id{};
    if (rank() == 0) check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    roster_->all_gather(rank() == 0 ? std::string(id.internal, sizeof id.internal) : "")[0].copy(
        id.internal, sizeof id.internal);
    watchdog_.watch("connecting with NCCL", [&] {
      ncclComm_t communicator = nullptr;
      check(ncclCommInitRank(&communicator, size(), id, rank()), "connecting with NCCL");
      communicator_ = communicator;
      return Event();
    });
  }

  ~NcclCommunicator() override {
    try {
      if (std::uncaught_exceptions() == 0) {
        synchronize("shutdown");
        roster_->leave();
      }
    } catch (const Error& error) {
      logging::warning("{}", error.what());
    }
    watchdog_.stand_down();
    roster_->hang_up();
    if (std::uncaught_exceptions() > 0) {
      abandon();
      return;
    }
    watchdog_.watch("closing NCCL", [&] {
      // ncclCommFinalize would wait for ranks that may have given up on this one. Nothing is left to flush.
      ncclCommAbort(communicator_);
      return Event();
    });
  }

  void synchronize(std::string_view label) override {
    watchdog_.watch(fmt::format("waiting for the other ranks ({})", label), [&] {
      stream_.synchronize();
      wg::synchronize(device());
      return Event();
    });
  }

 private:
  /// An abort ends this rank's kernels at once, but may then wait for the other ranks. They may be busy for
  /// long, and the error that is on its way out has yet to be printed.
  void abandon() const {
    std::packaged_task abort([communicator = communicator_.load()] { ncclCommAbort(communicator); });
    const std::future<void> done = abort.get_future();
    std::jthread thread = background_thread(std::move(abort));
    if (done.wait_for(std::chrono::seconds(1)) == std::future_status::timeout) thread.detach();
  }

  Work issue(Collective collective) override {
    const Stream current = Stream::current(device());
    const auto flight = std::make_shared<InFlight>(collective.tensor, stream_);
    // The call itself can block: NCCL connects to its peers when a collective first needs them.
    watchdog_.watch(collective.name, [&] {
      ready_.record(current);
      stream_.wait(ready_);
      check(enqueue(collective), collective.name);
      flight->done.record(stream_);
      // A captured event cannot be queried; synchronize() watches over the graph instead.
      return current.capturing() ? Event() : flight->done;
    });
    return Work([flight] { flight->wait(); });
  }

  ncclResult_t enqueue(const Collective& collective) {
    const ncclDataType_t type = nccl_type(collective.tensor.dtype());
    const size_t count = collective.tensor.numel(), shard_count = count / size();
    std::byte* all = collective.tensor.mutable_bytes();
    std::byte* mine = all + rank() * shard_count * size_of(collective.tensor.dtype());
    switch (collective.kind) {
      case Kind::reduce_scatter:
        return ncclReduceScatter(all, mine, shard_count, type, ncclSum, communicator_, stream_.native());
      case Kind::all_gather:
        return ncclAllGather(mine, all, shard_count, type, communicator_, stream_.native());
      case Kind::all_reduce:
        return ncclAllReduce(all, all, count, type, ncclSum, communicator_, stream_.native());
      default:
        return ncclBroadcast(all, all, count, type, collective.root, communicator_, stream_.native());
    }
  }

  void check(ncclResult_t status, std::string_view operation) {
    if (status == ncclSuccess) return;
    const std::string detail = nccl_error_text(status);
    // These two are how the loss of a peer shows.
    if (status == ncclRemoteError || (status == ncclSystemError && roster_->broken())) {
      fail("{}; NCCL says: {}", roster_->explain(operation, Clock::now()), detail);
    }
    fail("{} failed: {}; NCCL_DEBUG=WARN shows more{}", operation, detail,
         cuda_device_count() == 1 && ranks_on_this_machine() > 1 && status == ncclUnhandledCudaError
             ? ". Each rank sees only its own GPU; under Slurm, give --gpus-per-node and not --gpus-per-task"
             : "");
  }

  std::string asynchronous_error() const {
    ncclResult_t status = ncclSuccess;
    if (communicator_ != nullptr) ncclCommGetAsyncError(communicator_, &status);
    return status == ncclSuccess || status == ncclInProgress ? "" : nccl_error_text(status);
  }

  std::unique_ptr<Roster> roster_;
  Stream stream_;
  Event ready_;
  std::atomic<ncclComm_t> communicator_ = nullptr;
  Watchdog watchdog_;
};

/// Overrides a setting under which NCCL would not do what this backend relies on.
void insist_on(const char* name, const char* value, const char* reason) {
  const std::string old = process_variable(name);
  if (!old.empty() && old != value) logging::warning("using {}={}, because {}", name, value, reason);
  setenv(name, value, /*replace=*/1);
}

}  // namespace

std::shared_ptr<Communicator> connect_nccl(std::unique_ptr<Roster> roster, const std::string& address,
                                           Device device, bool shared) {
  if (shared) {
    if (roster->rank() == 0) logging::warning("ranks share a GPU, which is slow and only meant for tests");
    // NCCL refuses two ranks on a GPU only if it takes them to be on one machine.
    setenv("NCCL_HOSTID", fmt::format("widegrad-rank-{}", roster->rank()).c_str(), /*replace=*/1);
    setenv("NCCL_MNNVL_ENABLE", "0", /*replace=*/1);  // or it looks for NVLink between those machines
    insist_on("NCCL_NET", "Socket", "ranks that share a GPU only pose as machines on a network");
    setenv("NCCL_MAX_CTAS", "2", /*replace=*/0);
  }
  insist_on("NCCL_COMM_BLOCKING", "1", "a collective has to be on its stream when the call returns");
  insist_on("NCCL_GRAPH_MIXING_SUPPORT", "1", "a CUDA graph's collectives take turns with others");
  if (deterministic()) insist_on("NCCL_NVLS_ENABLE", "0", "sums in an NVLink switch vary from run to run");
  // Otherwise NCCL takes its buffers at the first collective of each kind, near the peak of memory.
  setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/0);
  // NCCL sets itself up over sockets, and prefers any other interface to loopback.
  if (address.empty()) setenv("NCCL_SOCKET_IFNAME", "=lo", /*replace=*/0);
  return std::make_shared<NcclCommunicator>(std::move(roster), device);
}

}  // namespace wg::dist
