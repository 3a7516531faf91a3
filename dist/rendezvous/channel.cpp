#include <array>
#include <cstddef>
#include <cstring>
#include <memory>
#include <thread>

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <widegrad/core/error.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/dist/rendezvous/channel.h>

namespace wg::dist {
namespace {

struct Endpoint {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  sockaddr* address() { return reinterpret_cast<sockaddr*>(&storage); }
};

Endpoint unix_endpoint(const Placement& placement) {
  const std::string name = fmt::format("widegrad-{}-{}", getuid(), checksum(as_bytes(placement.run)));
  Endpoint endpoint;
  auto* address = reinterpret_cast<sockaddr_un*>(&endpoint.storage);
  address->sun_family = AF_UNIX;
  name.copy(address->sun_path + 1, name.size());
  endpoint.length = offsetof(sockaddr_un, sun_path) + 1 + name.size();
  return endpoint;
}

/// Tries again until the deadline, since a name on Kubernetes appears only some time after its machine.
std::vector<Endpoint> tcp_endpoints(const std::string& host, int port, Clock::time_point deadline) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  for (bool warned = false;
       const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first);) {
    const std::string problem =
        fmt::format("cannot look up rank 0's machine \"{}\": {}", excerpt(host), gai_strerror(status));
    WG_REQUIRE(Clock::now() < deadline, "{}; set MASTER_ADDR to its name or address", problem);
    if (!std::exchange(warned, true)) logging::warning("{}; trying again", problem);
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<Endpoint> endpoints;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    Endpoint& endpoint = endpoints.emplace_back();
    std::memcpy(&endpoint.storage, entry->ai_addr, entry->ai_addrlen);
    endpoint.length = entry->ai_addrlen;
  }
  return endpoints;
}

std::vector<Endpoint> rank_zero_endpoints(const Placement& placement, Clock::time_point deadline) {
  if (placement.host.empty()) return {unix_endpoint(placement)};
  return tcp_endpoints(placement.host, placement.port, deadline);
}

/// Options are best effort: those for TCP do not apply to a Unix socket.
template <class T>
void set_socket_option(const Socket& socket, int level, int option, T value) {
  setsockopt(socket.descriptor(), level, option, &value, sizeof value);
}

Socket open_socket(const Endpoint& endpoint) {
  Socket socket(::socket(endpoint.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  // A restart takes over the port while the connections of the last run are still winding down.
  if (socket.is_open()) set_socket_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  return socket;
}

std::string routable_address(int descriptor, decltype(getsockname)* query) {
  Endpoint endpoint;
  std::array<char, NI_MAXHOST> text{};
  if (query(descriptor, endpoint.address(), &endpoint.length) != 0 || endpoint.storage.ss_family == AF_UNIX ||
      getnameinfo(endpoint.address(), endpoint.length, text.data(), text.size(), nullptr, 0,
                  NI_NUMERICHOST) != 0) {
    return "";
  }
  return is_loopback(text.data()) ? "" : text.data();
}

// On the wire a text is its 32-bit length and its bytes. A message is one text, which holds a byte for the
// type and then a text for each field.

void append_text(std::string& wire, std::string_view text) {
  const auto length = static_cast<uint32_t>(text.size());
  wire.append(reinterpret_cast<const char*>(&length), sizeof length).append(text);
}

/// The length of the text that starts `wire`, or 0 if too little has arrived to tell.
uint32_t announced_length(std::string_view wire) {
  uint32_t length = 0;
  if (wire.size() >= sizeof length) std::memcpy(&length, wire.data(), sizeof length);
  return length;
}

std::optional<std::string_view> take_text(std::string_view& wire) {
  const size_t end = sizeof(uint32_t) + announced_length(wire);
  if (wire.size() < end) return std::nullopt;
  const std::string_view text = wire.substr(0, end).substr(sizeof(uint32_t));
  wire.remove_prefix(end);
  return text;
}

}  // namespace

bool is_loopback(std::string_view host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

Socket listen_for_ranks(const Placement& placement, Clock::time_point deadline) {
  std::vector<Endpoint> endpoints = rank_zero_endpoints(placement, deadline);
  if (!placement.host.empty() && !is_loopback(placement.host)) {
    // Every interface, because a machine's own name often resolves to loopback on that machine.
    endpoints = tcp_endpoints(endpoints[0].storage.ss_family == AF_INET6 ? "::" : "0.0.0.0", placement.port,
                              deadline);
  }
  int error = 0;
  for (Endpoint& endpoint : endpoints) {
    Socket socket = open_socket(endpoint);
    if (socket.is_open() && bind(socket.descriptor(), endpoint.address(), endpoint.length) == 0 &&
        listen(socket.descriptor(), SOMAXCONN) == 0) {
      return socket;
    }
    error = errno;
    if (error == EADDRINUSE) break;
  }
  WG_REQUIRE(
      !placement.host.empty(),
      "rank 0 cannot open the meeting point of run \"{}\": {}; if another run has the same settings, give "
      "each its own WIDEGRAD_RUN_ID",
      placement.run, std::strerror(error));
  refuse("rank 0 cannot listen on port {}: {}; set WIDEGRAD_PORT to a free port for every rank",
         placement.port, std::strerror(error));
}

Socket connect_to_rank_zero(const Placement& placement, Clock::time_point deadline) {
  std::vector<Endpoint> endpoints = rank_zero_endpoints(placement, deadline);
  const std::string where =
      placement.host.empty() ? "on this machine" : fmt::format("{} port {}", placement.host, placement.port);
  int error = 0;
  Clock::time_point complaint = Clock::now() + kQuietWait;
  do {
    if (Clock::now() > complaint) {
      logging::warning("still waiting for rank 0 ({}: {})", where, std::strerror(error));
      complaint = Clock::time_point::max();
    }
    for (Endpoint& endpoint : endpoints) {
      Socket socket = open_socket(endpoint);
      // This also bounds connect(), for a machine that drops packets.
      set_socket_option(socket, SOL_SOCKET, SO_SNDTIMEO, timeval{.tv_sec = 2});
      if (connect(socket.descriptor(), endpoint.address(), endpoint.length) == 0) return socket;
      error = errno;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(placement.host.empty() ? 10 : 100));
  } while (Clock::now() < deadline);
  fail("rendezvous failed: rank 0 never joined ({}: {}); WIDEGRAD_TIMEOUT sets how long ranks wait", where,
       std::strerror(error));
}

std::pair<Socket, Socket> socket_pair() {
  std::array<int, 2> ends{};
  WG_ENSURE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0, "socketpair: {}",
            std::strerror(errno));
  return {Socket(ends[0]), Socket(ends[1])};
}

Channel::Channel(Socket socket) : socket_(std::move(socket)) {
  if (!is_open()) return;
  set_socket_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
  set_socket_option(socket_, SOL_SOCKET, SO_SNDTIMEO, timeval{.tv_sec = 10});
}

std::string Channel::own_address() const { return routable_address(descriptor(), getsockname); }
std::string Channel::peer_address() const { return routable_address(descriptor(), getpeername); }

void Channel::send(const Message& message) const {
  std::string body(1, static_cast<char>(message.type)), wire;
  for (const std::string& field : message.fields) append_text(body, field);
  append_text(wire, body);
  for (std::string_view rest = wire; !rest.empty();) {
    const ssize_t sent = ::send(descriptor(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return hang_up();
    rest.remove_prefix(sent);
  }
}

std::optional<std::vector<Message>> Channel::receive(size_t limit) {
  std::array<char, 16384> bytes{};
  const ssize_t count = recv(descriptor(), bytes.data(), bytes.size(), 0);
  if (count == 0 || (count < 0 && errno != EINTR)) return std::nullopt;
  if (count > 0) partial_.append(bytes.data(), count);

  std::vector<Message> messages;
  std::string_view rest = partial_;
  while (auto body = take_text(rest)) {
    if (body->empty()) return std::nullopt;
    Message& message = messages.emplace_back(Message{static_cast<Message::Type>(body->front())});
    body->remove_prefix(1);
    while (const auto field = take_text(*body)) message.fields.emplace_back(*field);
    if (!body->empty()) return std::nullopt;
  }
  if (announced_length(rest) > limit) return std::nullopt;
  partial_.erase(0, partial_.size() - rest.size());
  return messages;
}

void Channel::hang_up() const { shutdown(descriptor(), SHUT_RDWR); }

}  // namespace wg::dist
