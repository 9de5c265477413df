#pragma once

#include <signal.h>  // NOLINT(modernize-deprecated-headers): <csignal> need not declare POSIX.
#include <sys/prctl.h>
#include <sys/types.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <optional>
#include <string>
#include <utility>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/text.hpp"

namespace ddp::detail {

inline void flush_output() {
  std::cout.flush();
  std::clog.flush();
  static_cast<void>(std::fflush(nullptr));
}

/// Its address is null without an OpenMP runtime. It is renamed so as not to clash with `<omp.h>`.
[[gnu::weak]] int pause_openmp(int kind) __asm__("omp_pause_resource_all");

/// Must be called before a fork. The child has none of OpenMP's threads, and its next parallel
/// region would wait for them for ever. After a pause, the runtime starts new ones.
inline void end_openmp_threads() {
  constexpr int omp_pause_soft = 1;
  if (&pause_openmp != nullptr) pause_openmp(omp_pause_soft);
}

/// A forked process. It is killed when this object is destroyed or the parent dies.
class ChildProcess {
 public:
  struct Exit {
    int status = 0;
    int signal = 0;  // This is 0 unless a signal killed the process.

    /// Returns a nonzero exit status. A signal is reported as shells do, as 128 plus its number.
    [[nodiscard]] int as_failure() const {
      if (signal != 0) return 128 + signal;
      return status != 0 ? status : EXIT_FAILURE;
    }
  };

  /// The child runs `body`, which must not throw, and exits with its result. It runs none of the
  /// parent's exit handlers or static destructors.
  explicit ChildProcess(FunctionRef<int()> body) {
    flush_output();  // Otherwise the child would print the parent's buffers again.
    end_openmp_threads();
    const pid_t parent = ::getpid();
    id_ = CloseOnFork::fork_and_keep();  // NOLINT(cppcoreguidelines-prefer-member-initializer)
    if (id_ < 0) throw_system_error("start a process");
    if (id_ > 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(EXIT_FAILURE);  // The parent died before the `prctl`.
    const int status = body();
    flush_output();
    ::_exit(status);
  }

  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ChildProcess(ChildProcess&& other) noexcept
      : id_{std::exchange(other.id_, 0)}, has_ended_{other.has_ended_} {}
  ChildProcess& operator=(ChildProcess&&) = delete;

  ~ChildProcess() {
    if (!is_running()) return;
    ::kill(id_, SIGKILL);
    while (::waitpid(id_, nullptr, 0) < 0 && errno == EINTR) {
    }
  }

  /// Returns the process id, also after the process has ended.
  [[nodiscard]] pid_t id() const { return id_; }
  [[nodiscard]] bool is_running() const { return id_ > 0 && !has_ended_; }

  void send(int signal) const {
    if (is_running()) ::kill(id_, signal);
  }

  /// Returns whether the process was stopped at the last `reap`.
  [[nodiscard]] bool is_stopped() const { return is_stopped_; }

  /// Returns how the child ended, but only once, and never blocks. A program that ignores SIGCHLD
  /// gets no details from the system, and sees status 0.
  std::optional<Exit> reap() {
    int details = 0;
    if (!is_running() || ::waitpid(id_, &details, WNOHANG | WUNTRACED | WCONTINUED) == 0) {
      return std::nullopt;
    }
    is_stopped_ = WIFSTOPPED(details);
    if (is_stopped_ || WIFCONTINUED(details)) return std::nullopt;
    has_ended_ = true;
    if (WIFSIGNALED(details)) return Exit{.signal = WTERMSIG(details)};
    return Exit{.status = WEXITSTATUS(details)};
  }

 private:
  pid_t id_ = 0;
  bool has_ended_ = false;
  bool is_stopped_ = false;
};

/// Describes the exit of a process that ended before its function returned.
inline std::string describe_sudden_end(const ChildProcess::Exit& ending) {
  if (ending.signal == 0)
    return concat("exited with status ", ending.status, " before its function returned");
  // NOLINTNEXTLINE(concurrency-mt-unsafe): a launcher has one thread.
  return concat("was killed by signal ", ending.signal, " (", ::strsignal(ending.signal), ")");
}

}  // namespace ddp::detail
