#include <csignal>
#include <cstring>
#include <utility>

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <widegrad/apps/text/conversation.h>
#include <widegrad/apps/text/jinja_process.h>
#include <widegrad/core/format.h>
#include <widegrad/core/text.h>
#include <widegrad/jinja_program.h>

namespace wg::data {
namespace {

// As chat_template.py has them.
constexpr int kLifelineFile = 3, kNoJinjaStatus = 3, kNoMemoryStatus = 4;
/// A shell's, which stands in for python3 where a version manager is used.
constexpr int kNoProgramStatus = 127;

/// Runs the first line of its input. The working folder may be a stranger's, so nothing is imported from it.
constexpr const char* kJinjaLoader =
    "import sys; sys.path[:] = filter(None, sys.path); import json; "
    "exec(json.loads(sys.stdin.buffer.readline()))";

/// With `socket` as its input and output. It has a process group of its own, so that Ctrl-C is left to this
/// process. Returns 0 if there is no such program.
pid_t spawn_python(int socket, int lifeline) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, socket, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, socket, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, lifeline, kLifelineFile);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t all, none;
  sigfillset(&all);
  sigemptyset(&none);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);
  const char* const words[] = {"python3", "-c", kJinjaLoader, "widegrad-chat-template", nullptr};
  pid_t process = 0;
  const int error =
      posix_spawnp(&process, words[0], &files, &attributes, const_cast<char* const*>(words), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  WG_ENSURE(error == 0 || error == ENOENT || error == EACCES, "cannot start python3: {}",
            std::strerror(error));
  return error == 0 ? process : 0;
}

}  // namespace

JinjaProcess::JinjaProcess(const Json& templates, const Json& tokens, std::string name)
    : setup_(Json::object({{"templates", templates},
                           {"tokens", tokens},
                           {"seconds", kMaxSeconds},
                           {"memory", kMaxMemory},
                           {"bytes", uint64_t{kMaxChatText}}})
                 .dump()),
      name_(std::move(name)) {}

int64_t JinjaProcess::post(const Json& request) {
  const std::lock_guard lock(mutex_);
  if (process_ == 0 && !failure_) {
    try {
      start();
    } catch (const TemplateError&) {
      failure_ = std::current_exception();
    }
  }
  if (!failure_) {
    unsent_.append(request.dump()) += '\n';
    send_some();
  }
  return posted_++;
}

Json JinjaProcess::collect(int64_t number) {
  std::unique_lock lock(mutex_);
  try {
    while (!failure_ && answered_ <= number) await_reply();
  } catch (const TemplateError&) {
    failure_ = std::current_exception();
  }
  const auto line = replies_.extract(number);
  if (line.empty()) std::rethrow_exception(failure_);
  lock.unlock();
  Json reply = Json::parse(line.mapped(), "what the chat template wrote");
  WG_REQUIRE(!reply.has("fault"), "{}", excerpt(reply.get<std::string>("fault"), 400));
  return reply;
}

void JinjaProcess::start() {
  int ends[2] = {-1, -1}, lifeline[2] = {-1, -1};
  {
    const wg::detail::ScopeExit close_theirs([&] {
      socket_ = ends[0];
      lifeline_ = lifeline[1];
      close(ends[1]);
      close(lifeline[0]);
    });
    WG_ENSURE(
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 && pipe2(lifeline, O_CLOEXEC) == 0,
        "cannot start python3: {}", std::strerror(errno));
    process_ = spawn_python(ends[1], lifeline[0]);
  }
  if (process_ == 0) report_end();
  unsent_ = fmt::format("{}\n{}\n", Json(kJinjaProgram).dump(), setup_);
  const int64_t number = posted_++;
  await_reply();
  const Json reply = Json::parse(replies_.extract(number).mapped(), "what python3 wrote");
  if (!reply.has("fault")) return;
  stop();
  throw TemplateError(fmt::format("{} {}", name_, excerpt(reply.get<std::string>("fault"), 400)));
}

/// If the process has ended, receiving will tell.
void JinjaProcess::send_some() {
  const ssize_t sent = send(socket_, unsent_.data(), unsent_.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent > 0) unsent_.erase(0, sent);
}

void JinjaProcess::await_reply() {
  constexpr size_t kBlock = 1 << 16;
  const int64_t before = answered_;
  while (answered_ == before) {
    pollfd wanted = {socket_, static_cast<short>(unsent_.empty() ? POLLIN : POLLIN | POLLOUT)};
    if (poll(&wanted, 1, -1) <= 0) continue;
    if ((wanted.revents & POLLOUT) != 0) send_some();
    if (wanted.revents == POLLOUT) continue;
    const size_t old = received_.size();
    received_.resize(old + kBlock);
    const ssize_t size = recv(socket_, received_.data() + old, kBlock, MSG_DONTWAIT);
    received_.resize(old + std::max<ssize_t>(size, 0));
    if (size == 0 || (size < 0 && errno != EINTR && errno != EAGAIN)) report_end();
    size_t begin = 0;
    for (size_t end = received_.find('\n', old); end != received_.npos;
         end = received_.find('\n', begin = end + 1))
      replies_[answered_++] = received_.substr(begin, end - begin);
    received_.erase(0, begin);
  }
}

void JinjaProcess::report_end() {
  // It has closed its end, and so is about to exit.
  siginfo_t end = {};
  const bool began = process_ != 0;
  while (began && waitid(P_PID, process_, &end, WEXITED | WNOWAIT) < 0 && errno == EINTR) continue;
  stop();
  const bool exited = end.si_code == CLD_EXITED;
  if (!began || (exited && (end.si_status == kNoJinjaStatus || end.si_status == kNoProgramStatus))) {
    throw NoJinja(
        fmt::format("{} needs python3 with Jinja2, which `apt install python3-jinja2`, `conda install "
                    "jinja2` or `pip install jinja2` gives",
                    name_));
  }
  if (exited && end.si_status == kNoMemoryStatus) {
    throw TemplateError(fmt::format("{} is past its limit of {} of memory, or of {} characters of text",
                                    name_, format_bytes(kMaxMemory), format_count(kMaxChatText)));
  }
  if (!exited && end.si_status == SIGPROF)
    throw TemplateError(fmt::format("{} is past its limit of {} seconds", name_, kMaxSeconds));
  throw TemplateError(
      fmt::format("the python3 that runs {} ended with {} {}; it needs Python 3.10 and Jinja2 3.1", name_,
                  exited ? "status" : "signal", end.si_status));
}

void JinjaProcess::stop() {
  for (int* file : {&socket_, &lifeline_}) {
    if (*file >= 0) close(std::exchange(*file, -1));
  }
  if (process_ == 0) return;
  kill(-process_, SIGKILL);
  while (waitpid(process_, nullptr, 0) < 0 && errno == EINTR) continue;
  process_ = 0;
}

}  // namespace wg::data
