#include <algorithm>
#include <cerrno>
#include <cstring>
#include <list>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <sys/socket.h>

#include <widegrad/config.h>
#include <widegrad/core/format.h>
#include <widegrad/core/log.h>
#include <widegrad/core/text.h>
#include <widegrad/dist/rendezvous/hub.h>

namespace wg::dist {
namespace {

class Hub {
 public:
  Hub(const Placement& placement, Socket listener, Channel rank_zero)
      : placement_(placement), listener_(std::move(listener)), members_(placement.size) {
    members_[0] = {.channel = std::move(rank_zero), .joined = true};
  }

  void run() {
    Clock::time_point complaint = Clock::now() + kQuietWait;
    while (members_[0].channel.is_open()) {
      // poll() passes over closed sockets, whose descriptor is -1.
      std::vector<pollfd> watched{{listener_.descriptor(), POLLIN}};
      for (const Member& member : members_) watched.push_back({member.channel.descriptor(), POLLIN});
      for (const Channel& stranger : strangers_) watched.push_back({stranger.descriptor(), POLLIN});
      const Clock::time_point asleep = Clock::now();
      poll(watched.data(), watched.size(), roll_call_ends_ ? 50 : 200);
      // Only a process that was suspended oversleeps like this.
      if (Clock::now() - asleep > std::chrono::milliseconds(700)) pause_ = {asleep, Clock::now()};

      auto event = watched.begin() + 1;
      for (int rank = 0; rank < placement_.size; ++rank) {
        if (event++->revents != 0) hear_member(rank);
      }
      for (Channel& stranger : strangers_) {
        if (event++->revents != 0) hear_stranger(stranger);
      }
      strangers_.remove_if([](const Channel& stranger) { return !stranger.is_open(); });
      if (watched[0].revents != 0 && listener_.is_open()) accept_stranger();
      if (roll_call_ends_ && (Clock::now() > *roll_call_ends_ || all(&Member::answered))) end_roll_call();
      if (Clock::now() > complaint && !all(&Member::joined)) {
        logging::warning("still waiting for {}, of the {} ranks that {} announced{}",
                         ranks_without(&Member::joined), placement_.size, placement_.launcher,
                         placement_.launcher == "srun"
                             ? ". In a shell from `srun --pty`, put `srun --overlap` before the command, or "
                               "unset SLURM_PROCID to run alone"
                             : "");
        complaint = Clock::time_point::max();
      }
    }
  }

 private:
  struct Member {
    Channel channel;
    bool joined = false;
    bool answered = false;
    bool waiting = false;
    bool gathered = false;
    std::string text;
  };

  bool all(bool Member::*flag) const { return std::ranges::all_of(members_, flag); }

  void accept_stranger() {
    Socket socket(accept4(listener_.descriptor(), nullptr, nullptr, SOCK_CLOEXEC));
    if (socket.is_open()) {
      strangers_.emplace_back(std::move(socket));
    } else if (errno == EMFILE || errno == ENFILE) {
      blame(fmt::format("rank 0 cannot accept more ranks: {}; raise `ulimit -n`", std::strerror(errno)));
      listener_ = Socket();
    }
  }

  void hear_stranger(Channel& stranger) {
    const auto messages = stranger.receive(4096);
    if (messages && messages->empty()) return;
    Channel channel = std::exchange(stranger, Channel());
    if (!messages || messages->front().type != Message::Type::hello || messages->front().fields.size() != 4)
      return;

    const std::vector<std::string>& theirs = messages->front().fields;
    if (const std::string reason = reason_to_refuse(theirs); !reason.empty()) {
      return channel.send({Message::Type::refusal, {reason}});
    }
    const int rank = claimed_rank(theirs);
    members_[rank] = {.channel = std::move(channel), .joined = true};
    if (all(&Member::joined)) listener_ = Socket();
    if (!fault_.empty()) members_[rank].channel.send({Message::Type::fault, {fault_}});
    if (roll_call_ends_) members_[rank].channel.send({Message::Type::call});
    for (const Message& message : *messages) handle(rank, message);
  }

  static int claimed_rank(const std::vector<std::string>& greeting) {
    return static_cast<int>(std::strtol(greeting[3].c_str(), nullptr, 10));
  }

  std::string reason_to_refuse(const std::vector<std::string>& theirs) const {
    const std::vector<std::string> ours = hello(placement_).fields;
    if (theirs[0] != ours[0]) return fmt::format("it runs Widegrad {}, not {}", ours[0], excerpt(theirs[0]));
    if (theirs[1] != ours[1]) return "it belongs to another run; give this one its own WIDEGRAD_PORT";
    if (theirs[2] != ours[2]) return fmt::format("its run has {} ranks, not {}", ours[2], excerpt(theirs[2]));
    const int rank = claimed_rank(theirs);
    if (rank < 0 || rank >= placement_.size || members_[rank].joined) {
      return fmt::format("another process has joined as rank {}", rank);
    }
    return "";
  }

  void hear_member(int rank) {
    const auto messages = members_[rank].channel.receive();
    if (!messages) {
      members_[rank].channel = Channel();
      return blame_exit(rank);
    }
    for (const Message& message : *messages) handle(rank, message);
  }

  void handle(int rank, const Message& message) {
    Member& member = members_[rank];
    if (message.type == Message::Type::gather && message.fields.size() == 1) {
      member.gathered = true;
      member.text = message.fields[0];
      if (!all(&Member::gathered)) return;
      Message texts{Message::Type::gather};
      for (Member& each : members_) {
        texts.fields.push_back(std::move(each.text));
        each.gathered = false;
      }
      tell_all(texts);
    } else if (message.type == Message::Type::stuck && !roll_call_ends_ && fault_.empty()) {
      roll_call_ends_ = Clock::now() + kRollCallTime;
      tell_all({Message::Type::call});
    } else if (message.type == Message::Type::answer && message.fields.size() == 1) {
      member.answered = true;
      member.waiting = message.fields[0] == "waiting";
      if (message.fields[0] == "leaving") blame_exit(rank);
    }
  }

  /// Such as "rank 1" or "rank 1, rank 3": those whose `flag` is false.
  std::string ranks_without(bool Member::*flag) const {
    constexpr size_t kMostNamed = 8;
    std::vector<int> ranks;
    for (int rank = 0; rank < placement_.size; ++rank) {
      if (!(members_[rank].*flag)) ranks.push_back(rank);
    }
    const size_t unnamed = ranks.size() - std::min(ranks.size(), kMostNamed);
    ranks.resize(ranks.size() - unnamed);
    return fmt::format("rank {}{}", fmt::join(ranks, ", rank "),
                       unnamed == 0 ? "" : fmt::format(" and {} more", unnamed));
  }

  void end_roll_call() {
    roll_call_ends_.reset();
    if (!all(&Member::joined)) return blame(ranks_without(&Member::joined) + " never joined");
    if (!all(&Member::answered)) return blame(ranks_without(&Member::answered) + " stopped responding");
    if (const auto [began, ended] = pause_; Clock::now() - ended < 4 * kRollCallTime) {
      return blame(fmt::format("the job was paused for {}, which counts as waiting",
                               format_duration(std::chrono::duration<double>(ended - began).count())));
    }
    if (!all(&Member::waiting))
      return blame(ranks_without(&Member::waiting) + " kept running but never got there");
    blame("every rank is alive and waiting, so the network or a device is at fault");
  }

  void blame_exit(int rank) { blame(fmt::format("rank {} has exited", rank)); }

  /// The first fault stands: whatever follows is its consequence.
  void blame(std::string fault) {
    if (!fault_.empty()) return;
    fault_ = std::move(fault);
    tell_all({Message::Type::fault, {fault_}});
  }

  /// Rank 0 hears last, because it may exit on what it hears and take this thread with it.
  void tell_all(const Message& message) const {
    for (auto member = members_.rbegin(); member != members_.rend(); ++member) {
      if (member->channel.is_open()) member->channel.send(message);
    }
  }

  const Placement& placement_;
  Socket listener_;
  std::vector<Member> members_;
  std::list<Channel> strangers_;  // connected, but yet to say who they are
  std::optional<Clock::time_point> roll_call_ends_;
  std::pair<Clock::time_point, Clock::time_point> pause_;  // the latest
  std::string fault_;
};

}  // namespace

Message hello(const Placement& placement) {
  return {Message::Type::hello,
          {WG_VERSION, placement.run, std::to_string(placement.size), std::to_string(placement.rank)}};
}

void run_hub(const Placement& placement, Socket listener, Channel rank_zero) {
  Hub(placement, std::move(listener), std::move(rank_zero)).run();
}

}  // namespace wg::dist
