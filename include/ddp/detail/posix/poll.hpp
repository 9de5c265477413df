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

inline int poll_timeout(Seconds limit) {
  const Seconds bounded = std::clamp<Seconds>(limit, Seconds::zero(), std::chrono::hours{1});
  return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(bounded).count());
}

/// Sleeps until one of `conditions` holds or `limit` has passed. It may return early.
inline void sleep_until_any(std::span<pollfd> conditions, Seconds limit) {
  if (::poll(conditions.data(), conditions.size(), poll_timeout(limit)) < 0 && errno != EINTR) {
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

  /// Returns whether it was set within `limit`.
  bool wait(Seconds limit) const noexcept {  // NOLINT(modernize-use-nodiscard)
    pollfd condition = is_set();
    for (const Stopwatch watch; condition.revents == 0 && watch.elapsed() < limit;) {
      ::poll(&condition, 1, poll_timeout(limit - watch.elapsed()));
    }
    return condition.revents != 0;
  }

 private:
  FileDescriptor file_{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event"};
};

}  // namespace ddp::detail
