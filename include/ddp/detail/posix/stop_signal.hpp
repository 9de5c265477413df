#pragma once

#include <signal.h>  // NOLINT(modernize-deprecated-headers): <csignal> need not declare POSIX.

#include <array>
#include <atomic>
#include <csignal>
#include <cstddef>
#include <exception>
#include <mutex>
#include <utility>

namespace ddp::detail {

/// Catches SIGTERM and SIGUSR1, by which schedulers and clouds announce preemption. While any
/// `StopSignal` lives, they do not end the process. The program's own handler is still called.
class StopSignal {
 public:
  StopSignal() {
    const std::lock_guard lock{shared().mutex};
    ++shared().listeners;
    if (std::exchange(shared().is_installed, true)) return;
    struct sigaction action{};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    for (std::size_t i = 0; i < signals.size(); ++i) {
      ::sigaction(signals[i], nullptr, &shared().previous[i]);
      ::sigaction(signals[i], &action, nullptr);
    }
  }

  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;

  /// The last listener raises a signal again that nobody has taken, since it was only deferred.
  ~StopSignal() {
    std::unique_lock lock{shared().mutex};
    if (--shared().listeners > 0) return;
    uninstall();
    lock.unlock();
    seen_ = shared().taken;
    const int signal = take();
    if (signal != 0 && std::uncaught_exceptions() == 0) act_as_before(signal);
  }

  /// Returns the latest signal that this listener has not yet taken, or 0.
  int take() {
    const unsigned count = shared().count;
    if (std::exchange(seen_, count) == count) return 0;
    shared().taken = count;
    return shared().last;
  }

  static bool has_ever_come() { return shared().count > 0; }

  /// Catches the signals until the process ends. A signal often comes twice, from the scheduler and
  /// through the launcher, and the second must not cut a clean exit short.
  static void listen_for_good() {
    const std::lock_guard lock{shared().mutex};
    ++shared().listeners;
  }

  /// Restores the previous handlers in a process that was forked while this object lived.
  void leave_to_parent() {
    shared().listeners = 0;
    uninstall();
    if (const int signal = take()) act_as_before(signal);
  }

  /// Ends the process as `signal` would have, unless the program handles or ignores it.
  static void act_as_before(int signal) {
    const struct sigaction& previous = previous_for(signal);
    if (previous.sa_handler != SIG_DFL) return;
    ::sigaction(signal, &previous, nullptr);
    static_cast<void>(std::raise(signal));
  }

 private:
  static constexpr std::array signals{SIGTERM, SIGUSR1};

  struct Shared {
    std::mutex mutex;
    int listeners = 0;
    bool is_installed = false;
    std::array<struct sigaction, signals.size()> previous{};
    std::atomic<int> last = 0;
    std::atomic<unsigned> count = 0;
    std::atomic<unsigned> taken = 0;  // It is `count` as of the last `take`.
  };

  static Shared& shared() {
    static constinit Shared state;
    return state;
  }

  static const struct sigaction& previous_for(int signal) {
    return shared().previous[signal == signals[0] ? 0 : 1];
  }

  static void on_signal(int signal, siginfo_t* details, void* context) {
    shared().last = signal;
    ++shared().count;
    const struct sigaction& previous = previous_for(signal);
    if (previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) return;
    (previous.sa_flags & SA_SIGINFO) != 0 ? previous.sa_sigaction(signal, details, context)
                                          : previous.sa_handler(signal);
  }

  /// Restores the previous handlers, except where the program has installed another since.
  static void uninstall() {
    shared().is_installed = false;
    for (const int signal : signals) {
      struct sigaction current{};
      ::sigaction(signal, nullptr, &current);
      if (current.sa_sigaction == on_signal) ::sigaction(signal, &previous_for(signal), nullptr);
    }
  }

  unsigned seen_ = shared().taken;
};

}  // namespace ddp::detail
