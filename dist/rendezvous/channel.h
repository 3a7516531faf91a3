// The sockets over which ranks find each other and report trouble. No tensor passes through them.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <widegrad/core/file.h>
#include <widegrad/dist/rendezvous/placement.h>

namespace wg::dist {

using Clock = std::chrono::steady_clock;

/// After this long, ranks that have not met yet say who is missing.
inline constexpr std::chrono::seconds kQuietWait{5};

/// Whether `host` is "localhost" or a loopback address. It is not looked up.
bool is_loopback(std::string_view host);

using Socket = Descriptor;

/// Where rank 0 waits for the others. On one machine this is a Unix socket in the abstract namespace, named
/// after the run: it needs no port and no file, and vanishes with its process, so nothing can go stale.
Socket listen_for_ranks(const Placement& placement, Clock::time_point deadline);

/// Keeps trying until `deadline`, because rank 0 may start last.
Socket connect_to_rank_zero(const Placement& placement, Clock::time_point deadline);

std::pair<Socket, Socket> socket_pair();

struct Message {
  enum class Type : uint8_t {
    hello,    ///< To the hub: version, run, size and rank.
    refusal,  ///< From the hub: why that rank cannot join.
    gather,   ///< To the hub: one text. From it: every rank's.
    stuck,    ///< To the hub: find out who is holding this rank up.
    call,     ///< From the hub: answer if you can.
    answer,   ///< To the hub: "running", "waiting" for the others, or "leaving".
    fault,    ///< From the hub: who is to blame. The run is over.
  };
  Type type;
  std::vector<std::string> fields;
};

/// A connected socket that carries whole messages. One thread may send while another receives.
class Channel {
 public:
  explicit Channel(Socket socket = Socket());

  int descriptor() const { return socket_.descriptor(); }
  bool is_open() const { return socket_.is_open(); }
  /// Numeric addresses of the two ends; empty for a Unix socket or loopback.
  std::string own_address() const;
  std::string peer_address() const;

  /// Hangs up if the peer is gone or stops reading, which receive() then reports.
  void send(const Message& message) const;
  /// Waits for bytes and returns the messages that they complete, perhaps none. Returns nullopt once either
  /// end has hung up, or the peer sends something malformed or longer than `limit` bytes.
  std::optional<std::vector<Message>> receive(size_t limit = size_t{1} << 28);
  void hang_up() const;

 private:
  Socket socket_;
  std::string partial_;
};

}  // namespace wg::dist
