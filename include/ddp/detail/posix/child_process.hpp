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
#include "ddp/detail/posix/close_on_fork.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/text.hpp"

namespace ddp::detail {

inline void flush_output() {
  std::cout.flush();
  std::clog.flush();
  static_cast<void>(std::fflush(nullptr));
}

/// This is null unless the program has an OpenMP runtime. Its own name would clash with `<omp.h>`.
[[gnu::weak]] int pause_openmp(int kind) __asm__("omp_pause_resource_all");

/// A forked child has none of OpenMP's threads, and its next parallel region would wait for them
/// for ever. After a pause, the runtime starts new ones.
inline void end_openmp_threads() {
  constexpr int omp_pause_soft = 1;
  if (&pause_openmp != nullptr) pause_openmp(omp_pause_soft);
}

/// A forked process. It is killed when this object or the parent ends, however that ends.
class ChildProcess {
 public:
  struct Exit {
    int status = 0;
    int signal = 0;  // What killed it, or 0.

    /// A status other than 0. Shells report a signal so.
    [[nodiscard]] int as_failure() const {
      if (signal != 0) return 128 + signal;
      return status != 0 ? status : EXIT_FAILURE;
    }
  };

  /// The child runs `body`, which must not throw, and exits with its result. It runs none of the
  /// parent's exit handlers or static destructors.
  explicit ChildProcess(FunctionRef<int()> body) {
    flush_output();  // Or the child would print the parent's buffers again.
    end_openmp_threads();
    const pid_t parent = ::getpid();
    id_ = CloseOnFork::fork_and_keep();  // NOLINT(cppcoreguidelines-prefer-member-initializer)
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
  ChildProcess(ChildProcess&& other) noexcept
      : id_{std::exchange(other.id_, 0)}, has_ended_{other.has_ended_} {}
  ChildProcess& operator=(ChildProcess&&) = delete;

  ~ChildProcess() {
    if (!is_running()) return;
    ::kill(id_, SIGKILL);
    while (::waitpid(id_, nullptr, 0) < 0 && errno == EINTR) {
    }
  }

  /// It stays valid after the process has ended.
  [[nodiscard]] pid_t id() const { return id_; }
  [[nodiscard]] bool is_running() const { return id_ > 0 && !has_ended_; }

  void send(int signal) const {
    if (is_running()) ::kill(id_, signal);
  }

  /// As of the last `reap`.
  [[nodiscard]] bool is_stopped() const { return is_stopped_; }

  /// How the child ended, the first time that it is found to have. Never blocks. A program that
  /// ignores SIGCHLD gets no details from the system, and sees status 0.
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

/// For a process that did not get to the end of its function.
inline std::string describe_sudden_end(const ChildProcess::Exit& ending) {
  if (ending.signal == 0)
    return concat("exited with status ", ending.status, " before its function returned");
  // NOLINTNEXTLINE(concurrency-mt-unsafe): a launcher has one thread.
  return concat("was killed by signal ", ending.signal, " (", ::strsignal(ending.signal), ")");
}

}  // namespace ddp::detail
