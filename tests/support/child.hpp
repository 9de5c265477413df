#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <exception>
#include <functional>
#include <string>

#include "ddp/detail/warn.hpp"

namespace test {

/// Runs `body` in a forked child, which prints "the child saw: <message>" if it throws. Returns
/// whether the child ended by itself without an exception.
inline bool succeeds_in_child(const std::function<void()>& body) {
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(60);
    try {
      body();
    } catch (const std::exception& error) {
      ddp::detail::tell(std::string{"the child saw: "} + error.what());
      ::_exit(1);
    }
    ::_exit(0);
  }
  int status = 1;
  ::waitpid(child, &status, 0);
  return status == 0;
}

}  // namespace test
