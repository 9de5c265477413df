#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <span>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"

namespace ddp::detail {

inline pollfd readable(const FileDescriptor& file) { return {file.number(), POLLIN, 0}; }
inline pollfd writable(const FileDescriptor& file) { return {file.number(), POLLOUT, 0}; }

/// Sleeps until one of `conditions` holds or `limit` has passed. It may return early.
inline void sleep_until_any(std::span<pollfd> conditions, Seconds limit) {
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(
      std::clamp<Seconds>(limit, Seconds::zero(), std::chrono::hours{1}));
  if (::poll(conditions.data(), conditions.size(), static_cast<int>(milliseconds.count())) < 0 &&
      errno != EINTR) {
    throw_system_error("poll");
  }
}

/// A flag that a thread can wait for together with sockets.
class Event {
 public:
  void set() const { ::eventfd_write(file_.number(), 1); }

  void clear() const {
    eventfd_t count = 0;
    ::eventfd_read(file_.number(), &count);
  }

  [[nodiscard]] pollfd is_set() const { return readable(file_); }

 private:
  FileDescriptor file_{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event"};
};

}  // namespace ddp::detail
