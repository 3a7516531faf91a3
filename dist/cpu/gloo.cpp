// Collectives between CPU processes. A worker thread runs them, so that they overlap the caller's computing.
#include <algorithm>
#include <array>
#include <deque>
#include <future>
#include <map>

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/broadcast.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>
#include <sched.h>

#include <widegrad/core/log.h>
#include <widegrad/dist/backends.h>
#include <widegrad/dist/rendezvous/roster.h>

namespace wg::dist {
namespace {

/// Gloo's key-value store. While it connects, every rank sets as many keys as the others, each before anyone
/// reads it, so setting a key can be an all-gather.
class RosterStore final : public gloo::rendezvous::Store {
 public:
  explicit RosterStore(Roster& roster) : roster_(roster) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    for (const std::string& entry : roster_.all_gather(key + '\n' + std::string(data.begin(), data.end()))) {
      const size_t cut = entry.find('\n');
      values_[entry.substr(0, cut)].assign(entry.data() + cut + 1, entry.data() + entry.size());
    }
  }
  std::vector<char> get(const std::string& key) override { return values_.at(key); }
  void wait(const std::vector<std::string>& /*keys*/) override {}
  using Store::wait;

 private:
  Roster& roster_;
  std::map<std::string, std::vector<char>> values_;
};

/// Gloo's network thread spins while another thread holds a connection's lock. Were it to preempt that thread
/// on waking, it would spin for its whole time slice, so it inherits the scheduling policy that never
/// preempts.
std::shared_ptr<gloo::transport::Device> open_transport(const gloo::transport::tcp::attr& where) {
  const sched_param priority{};
  const bool switched =
      sched_getscheduler(0) == SCHED_OTHER && sched_setscheduler(0, SCHED_BATCH, &priority) == 0;
  auto transport = gloo::transport::tcp::CreateDevice(where);
  if (switched) sched_setscheduler(0, SCHED_OTHER, &priority);
  return transport;
}

std::atomic<Roster*> gloo_roster = nullptr;
std::atomic<std::terminate_handler> earlier_terminate = nullptr;

/// Gloo's network thread catches nothing, so a peer that dies just as it sends to it would abort this
/// process. This is the terminate handler for as long as a communicator lives.
void exit_on_uncaught_gloo_error() {
  try {
    if (std::current_exception()) std::rethrow_exception(std::current_exception());
  } catch (const gloo::IoException& error) {
    Roster* roster = gloo_roster;
    logging::error("{}; Gloo says: {}",
                   roster != nullptr ? roster->explain("a transfer", Clock::now()) : "a transfer failed",
                   error.what());
    std::_Exit(1);
  } catch (...) {
    earlier_terminate.load()();
  }
  earlier_terminate.load()();
}

/// out[i] = the sum of parts[k][i] in order of k, rounded once. `out` may be one of the parts.
template <class T>
void sum_parts(T* out, std::span<const T* const> parts, int64_t count) {
  using Wide = std::conditional_t<std::is_class_v<T>, float, T>;
  constexpr int64_t kBlock = 1024;
  std::array<Wide, kBlock> sums;
  for (int64_t begin = 0; begin < count; begin += kBlock) {
    const int64_t length = std::min(kBlock, count - begin);
    for (int64_t i = 0; i < length; ++i) sums[i] = convert<Wide>(parts[0][begin + i]);
    for (const T* part : parts.subspan(1)) {
      for (int64_t i = 0; i < length; ++i) sums[i] += convert<Wide>(part[begin + i]);
    }
    for (int64_t i = 0; i < length; ++i) out[begin + i] = convert<T>(sums[i]);
  }
}

class GlooCommunicator final : public Communicator {
 public:
  explicit GlooCommunicator(std::unique_ptr<Roster> roster)
      : Communicator(roster->rank(), roster->size(), Device::cpu()),
        roster_(std::move(roster)),
        worker_(background_thread([this](const std::stop_token& stop) { work(stop); })) {
    gloo_roster = roster_.get();
    if (std::get_terminate() != exit_on_uncaught_gloo_error)
      earlier_terminate = std::set_terminate(exit_on_uncaught_gloo_error);
  }

  ~GlooCommunicator() override {
    const bool unwinding = std::uncaught_exceptions() > 0;
    if (unwinding) {
      // After an error here, the other ranks may never issue what is still queued.
      const std::lock_guard lock(mutex_);
      queue_.clear();
    }
    worker_.request_stop();
    worker_.join();
    unwinding ? roster_->hang_up() : roster_->leave();
    context_.reset();
    if (std::get_terminate() == exit_on_uncaught_gloo_error) std::set_terminate(earlier_terminate);
    gloo_roster = nullptr;
  }

  void connect(const std::string& address) {
    submit("connecting with Gloo", [&] {
      gloo::transport::tcp::attr where;
      if (address.empty()) {
        where.hostname = "127.0.0.1";
      } else {
        where.hostname = address;
        where.iface = process_variable("GLOO_SOCKET_IFNAME");
      }
      auto transport = open_transport(where);
      context_ = std::make_shared<gloo::rendezvous::Context>(rank(), size());
      // Gloo allows each connection five times its timeout.
      context_->setTimeout(roster_->timeout() / 5 + std::chrono::milliseconds(1));
      RosterStore store(*roster_);
      context_->connectFullMesh(store, transport);
      context_->setTimeout(roster_->timeout());
    }).wait();
  }

  void synchronize(std::string_view /*label*/) override { last_.wait(); }

 private:
  struct Job {
    std::string name;
    std::function<void()> run;
    std::promise<void> done;
  };

  Work issue(Collective collective) override {
    // Taking the pointer counts as a write, which has to happen on the thread that owns the tensor.
    std::byte* data = collective.tensor.mutable_bytes();
    return submit(collective.name, [this, collective, data] {
      require_agreement(collective);
      run(collective, data);
    });
  }

  Work submit(std::string name, std::function<void()> run) {
    Job job{std::move(name), std::move(run)};
    last_ = Work([done = job.done.get_future().share()] { done.get(); });
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(job));
    wake_.notify_one();
    return last_;
  }

  void work(const std::stop_token& stop) {
    std::string failure;  // once set, Gloo's connections are in an unknown state for good
    for (;;) {
      std::unique_lock lock(mutex_);
      if (!wake_.wait(lock, stop, [&] { return !queue_.empty(); })) return;
      Job job = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();

      if (failure.empty()) failure = attempt(job);
      job.run = nullptr;  // lets go of the tensor before the caller wakes
      if (failure.empty()) {
        job.done.set_value();
      } else {
        context_.reset();  // ranks that wait for this one fail now, not at their timeout
        job.done.set_exception(std::make_exception_ptr(Error(failure)));
      }
    }
  }

  /// Why `job` failed; empty if it did not.
  std::string attempt(const Job& job) {
    const Roster::Waiting waiting(*roster_);
    const Clock::time_point start = Clock::now();
    try {
      job.run();
      return "";
    } catch (const Error& error) {
      return error.what();
    } catch (const gloo::IoException& error) {
      return fmt::format("{}; Gloo says: {}", roster_->explain(job.name, start), error.what());
    } catch (const std::exception& error) {
      return fmt::format("{} failed: {}", job.name, error.what());
    }
  }

  /// Gloo aborts the process, or mixes up buffers, when ranks disagree about a collective.
  void require_agreement(const Collective& collective) {
    struct Header {
      std::array<int64_t, 4> call;
      std::array<char, 96> name;
    };
    std::vector<Header> headers(size());
    Header& mine = headers[rank()];
    mine.call = {collective.tensor.numel(), static_cast<int64_t>(collective.tensor.dtype()),
                 static_cast<int64_t>(collective.kind), collective.root};
    collective.name.copy(mine.name.data(), mine.name.size() - 1);
    all_gather_bytes(headers.data(), headers.size() * sizeof(Header));

    const auto report = [&](int who) {
      const Header& header = headers[who];
      return fmt::format("rank {} issued {} on {}[{}]", who, header.name.data(),
                         static_cast<DType>(header.call[1]), header.call[0]);
    };
    for (int other = 1; other < size(); ++other) {
      if (headers[other].call == headers[0].call) continue;
      roster_->leave();
      fail("the ranks are out of step: {}, but {}", report(0), report(other));
    }
  }

  void run(const Collective& collective, std::byte* data) {
    const Tensor& tensor = collective.tensor;
    if (collective.kind == Kind::all_gather) return all_gather_bytes(data, tensor.nbytes());
    if (collective.kind == Kind::broadcast) {
      gloo::BroadcastOptions options(context_);
      options.setOutput(data, tensor.nbytes());
      options.setRoot(collective.root);
      return gloo::broadcast(options);
    }
    visit_dtype(tensor.dtype(), [&]<class T>(T) {
      T* elements = reinterpret_cast<T*>(data);
      if (collective.kind == Kind::all_reduce) return sum_everywhere(elements, tensor.numel());
      sum_own_shard(elements, tensor.numel() / size());
    });
  }

  void all_gather_bytes(void* data, size_t bytes) {
    gloo::AllgatherOptions options(context_);
    options.setOutput(static_cast<std::byte*>(data), bytes);
    gloo::allgather(options);
  }

  /// In Gloo's ring one rank finishes each element and the others copy it, so all get the same bits.
  template <class T>
  void sum_everywhere(T* data, int64_t count) {
    gloo::AllreduceOptions options(context_);
    options.setOutput(data, count);
    options.setAlgorithm(gloo::AllreduceOptions::Algorithm::RING);
    options.setReduceFunction([](void* out, const void* a, const void* b, size_t length) {
      const std::array parts{static_cast<const T*>(a), static_cast<const T*>(b)};
      sum_parts<T>(static_cast<T*>(out), parts, static_cast<int64_t>(length));
    });
    gloo::allreduce(options);
  }

  /// Gloo's reduce-scatter is bound to one buffer for life, so this one uses its sends and receives: each
  /// rank gets every other's copy of its shard, a piece at a time, and adds them up in rank order.
  template <class T>
  void sum_own_shard(T* data, int64_t shard_count) {
    constexpr uint64_t kSlot = uint64_t{0x80} << 56;  // Gloo's collectives keep to low values of the top byte
    constexpr int64_t kPiece = (int64_t{1} << 20) / sizeof(T);
    for (int64_t begin = 0; begin < shard_count; begin += kPiece) {
      const int64_t count = std::min(kPiece, shard_count - begin);
      const size_t bytes = count * sizeof(T);
      inbox_.resize(std::max(inbox_.size(), bytes * size()));
      T* mine = data + rank() * shard_count + begin;
      std::vector<const T*> parts(size(), mine);
      std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> receives, sends;
      for (int step = 1; step < size(); ++step) {
        const int peer = (rank() + step) % size();
        std::byte* incoming = inbox_.data() + peer * bytes;
        parts[peer] = reinterpret_cast<const T*>(incoming);
        receives.emplace_back(context_->createUnboundBuffer(incoming, bytes))->recv(peer, kSlot);
        sends.emplace_back(context_->createUnboundBuffer(data + peer * shard_count + begin, bytes))
            ->send(peer, kSlot);
      }
      for (const auto& buffer : receives) buffer->waitRecv(roster_->timeout());
      sum_parts<T>(mine, parts, count);
      for (const auto& buffer : sends) buffer->waitSend(roster_->timeout());
    }
  }

  std::unique_ptr<Roster> roster_;
  Work last_;

  // The worker's own.
  std::shared_ptr<gloo::rendezvous::Context> context_;
  std::vector<std::byte> inbox_;

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<Job> queue_;
  std::jthread worker_;
};

}  // namespace

std::shared_ptr<Communicator> connect_gloo(std::unique_ptr<Roster> roster, const std::string& address) {
  auto communicator = std::make_shared<GlooCommunicator>(std::move(roster));
  communicator->connect(address);
  return communicator;
}

}  // namespace wg::dist
