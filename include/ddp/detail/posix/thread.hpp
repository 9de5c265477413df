#pragma once

#include <pthread.h>
#include <signal.h>  // NOLINT(modernize-deprecated-headers): <csignal> need not declare POSIX.

#include <system_error>
#include <thread>
#include <utility>

#include "ddp/detail/posix/file_descriptor.hpp"

namespace ddp::detail {

/// While it lives, this thread, and any that it starts, receives no signal but its own faults.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    ::pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

/// Starts one of the library's own threads, which leaves signals to the program's threads.
/// Debuggers show `name`, which holds at most 15 characters.
template <class Body>
std::thread start_helper_thread(const char* name, Body body) {
  const SignalsBlocked inherited;
  try {
    return std::thread{[name, body = std::move(body)] {
      ::pthread_setname_np(::pthread_self(), name);
      body();
    }};
  } catch (const std::system_error& error) {
    throw_system_error("start a thread", error.code().value());
  }
}

}  // namespace ddp::detail
