#pragma once

#include <signal.h>  // NOLINT(modernize-deprecated-headers): <csignal> need not declare POSIX.
#include <sys/prctl.h>
#include <sys/types.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <utility>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"

namespace ddp::detail {

/// A forked process. It is killed when this object or the parent ends, however that ends.
class ChildProcess {
 public:
  struct Ending {
    int status = 0;
    int signal = 0;  // What killed it, or 0.
  };

  /// The child runs `body`, which must not throw, and exits with its result. It runs none of the
  /// parent's exit handlers or static destructors.
  explicit ChildProcess(FunctionRef<int()> body) {
    flush_output();  // Or the child would print the parent's buffers again.
    const pid_t parent = ::getpid();
    id_ = ::fork();  // NOLINT(cppcoreguidelines-prefer-member-initializer)
    if (id_ < 0) throw_system_error("start a process");
    if (id_ > 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(EXIT_FAILURE);  // It died before the request above.
    const int status = body();
    flush_output();
    ::_exit(status);
  }

  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ChildProcess(ChildProcess&& other) noexcept : id_{std::exchange(other.id_, 0)} {}
  ChildProcess& operator=(ChildProcess&&) = delete;

  ~ChildProcess() {
    if (!is_running()) return;
    ::kill(id_, SIGKILL);
    while (::waitpid(id_, nullptr, 0) < 0 && errno == EINTR) {
    }
  }

  [[nodiscard]] bool is_running() const { return id_ > 0; }

  void send(int signal) const {
    if (is_running()) ::kill(id_, signal);
  }

  /// As of the last `reap`.
  [[nodiscard]] bool is_stopped() const { return is_stopped_; }

  /// How the child ended, the first time that it is found to have. Never blocks. A program that
  /// ignores SIGCHLD gets no details from the system, and sees status 0.
  std::optional<Ending> reap() {
    int details = 0;
    if (!is_running() || ::waitpid(id_, &details, WNOHANG | WUNTRACED | WCONTINUED) == 0) {
      return std::nullopt;
    }
    is_stopped_ = WIFSTOPPED(details);
    if (is_stopped_ || WIFCONTINUED(details)) return std::nullopt;
    id_ = 0;
    if (WIFSIGNALED(details)) return Ending{.signal = WTERMSIG(details)};
    return Ending{.status = WEXITSTATUS(details)};
  }

 private:
  static void flush_output() {
    std::cout.flush();
    std::clog.flush();
    static_cast<void>(std::fflush(nullptr));
  }

  pid_t id_ = 0;
  bool is_stopped_ = false;
};

}  // namespace ddp::detail
