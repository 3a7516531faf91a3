// The python3 that runs chat templates, with the program in chat_template.py. Internal.
#pragma once

#include <mutex>

#include <sys/types.h>

#include <widegrad/core/json.h>
#include <widegrad/core/scope.h>

namespace wg::data {

/// The template is at fault, and no one conversation, so there is no use in going on to the next.
class TemplateError : public InputError {
 public:
  using InputError::InputError;
};

/// There is no python3 with Jinja2.
class NoJinja : public TemplateError {
 public:
  using TemplateError::TemplateError;
};

/// It starts at the first request. It ends with this object, or with this process however that ends. Several
/// threads may use it at once.
class JinjaProcess : wg::detail::Scoped {
 public:
  /// For compiling the templates, and for each conversation.
  static constexpr int kMaxSeconds = 5;
  static constexpr int64_t kMaxMemory = int64_t{1} << 30;

  /// `tokens` are the variables that name special tokens. `name` is for messages.
  JinjaProcess(const Json& templates, const Json& tokens, std::string name);
  ~JinjaProcess() { stop(); }

  /// Sends a request without waiting, so that both processes can work, and returns its number.
  int64_t post(const Json& request);
  /// Waits for that one's reply. One with a "fault" is refused with that.
  Json collect(int64_t number);

 private:
  void start();
  void send_some();
  /// Sends and receives until the next reply is there, or the process has ended.
  void await_reply();
  [[noreturn]] void report_end();
  void stop();

  std::string setup_, name_;
  std::mutex mutex_;
  pid_t process_ = 0;
  int socket_ = -1, lifeline_ = -1;
  std::string unsent_, received_;
  int64_t posted_ = 0, answered_ = 0;
  std::map<int64_t, std::string> replies_;  // that nobody has collected yet
  std::exception_ptr failure_;              // after which there are none
};

}  // namespace wg::data
