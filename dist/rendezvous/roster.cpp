#include <algorithm>

#include <widegrad/core/error.h>
#include <widegrad/dist/rendezvous/hub.h>
#include <widegrad/dist/rendezvous/roster.h>

namespace wg::dist {

Roster::Roster(Placement placement, double timeout_seconds)
    : placement_(std::move(placement)),
      timeout_(std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(timeout_seconds))) {
  if (rank() == 0) {
    Socket listener = listen_for_ranks(placement_, Clock::now() + timeout_);
    auto [own_end, hub_end] = socket_pair();
    channel_ = Channel(std::move(own_end));
    hub_ = background_thread(run_hub, placement_, std::move(listener), Channel(std::move(hub_end)));
  } else {
    channel_ = Channel(connect_to_rank_zero(placement_, Clock::now() + timeout_));
    send(hello(placement_));
  }
  listener_ = background_thread([this] { listen(); });
}

void Roster::send(const Message& message) {
  const std::lock_guard lock(sending_);
  channel_.send(message);
}

void Roster::listen() {
  while (auto messages = channel_.receive()) {
    for (Message& message : *messages) {
      if (message.type == Message::Type::call) {
        send({Message::Type::answer, {left_ ? "leaving" : waiting_ > 0 ? "waiting" : "running"}});
        continue;
      }
      const std::lock_guard lock(mutex_);
      if (message.type == Message::Type::gather && std::ssize(message.fields) == size()) {
        gathered_ = std::move(message.fields);
      } else if (fault_.empty() && !message.fields.empty()) {
        fault_ = message.fields[0];
        refused_ = message.type == Message::Type::refusal;
      }
      heard_.notify_all();
    }
  }
  const std::lock_guard lock(mutex_);
  if (fault_.empty()) fault_ = "rank 0 has exited";
  heard_.notify_all();
}

std::optional<std::vector<std::string>> Roster::try_all_gather(std::string text, Clock::time_point deadline) {
  send({Message::Type::gather, {std::move(text)}});
  std::unique_lock lock(mutex_);
  heard_.wait_until(lock, deadline, [&] { return gathered_ || !fault_.empty(); });
  return std::exchange(gathered_, std::nullopt);
}

std::vector<std::string> Roster::all_gather(std::string text) {
  const Waiting waiting(*this);
  const Clock::time_point start = Clock::now();
  if (auto texts = try_all_gather(std::move(text), start + timeout_)) return std::move(*texts);
  {
    const std::lock_guard lock(mutex_);
    WG_REQUIRE(!refused_, "rendezvous failed: rank 0 turned this process away, because {}", fault_);
  }
  throw Error(explain("rendezvous", start));
}

std::string Roster::find_own_address() {
  // Ranks beside rank 0 come in over loopback, so they take the address at which a distant rank found rank 0.
  const std::vector<std::string> sightings = all_gather(channel_.peer_address());
  if (std::string own = channel_.own_address(); !own.empty()) return own;
  return *std::ranges::max_element(sightings);
}

bool Roster::broken() const {
  const std::lock_guard lock(mutex_);
  return !fault_.empty();
}

std::string Roster::explain(std::string_view operation, Clock::time_point start) {
  const Waiting waiting(*this);  // or the roll call would blame the rank that asked for it
  const bool timed_out = Clock::now() >= start + timeout_;
  if (!broken()) send({Message::Type::stuck});
  std::unique_lock lock(mutex_);
  if (!heard_.wait_for(lock, 2 * kRollCallTime, [&] { return !fault_.empty(); })) {
    fault_ = "rank 0 stopped responding";
  }
  if (!timed_out) return fmt::format("{} failed: {}", operation, fault_);
  return fmt::format("{} timed out after {:g} s: {}; WIDEGRAD_TIMEOUT sets how long ranks wait", operation,
                     std::chrono::duration<double>(timeout_).count(), fault_);
}

void Roster::leave() {
  if (!left_.exchange(true)) try_all_gather("", Clock::now() + std::chrono::seconds(2));
}

}  // namespace wg::dist
