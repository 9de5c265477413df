#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "ddp/detail/warn.hpp"

namespace ddp::detail {

/// Returns a number that is greater in a forked child than in its parent. It makes no system call.
inline int fork_depth() {
  static int depth = 0;
  [[maybe_unused]] static const int status = ::pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth;
}

/// Handlers for `fork` that end with their objects, which those of `pthread_atfork` cannot.
class ForkHandlers {
 public:
  /// It runs in both processes after the fork.
  using Finish = std::function<void(bool is_child)>;
  /// It runs in the parent before the fork, and may return an empty function.
  using Prepare = std::function<Finish()>;

  /// Calls `prepare` at each fork while `owner` lives. The newest handler is called first. Neither
  /// it nor its result may throw.
  static void add(std::weak_ptr<const void> owner, Prepare prepare) {
    ForkHandlers& self = instance();
    const std::lock_guard lock{self.mutex_};
    std::erase_if(self.handlers_, [](const Handler& old) { return old.owner.expired(); });
    self.handlers_.insert(self.handlers_.begin(), {std::move(owner), std::move(prepare)});
  }

 private:
  struct Handler {
    std::weak_ptr<const void> owner;
    Prepare prepare;
  };

  ForkHandlers() {
    ::pthread_atfork([] { instance().prepare(); }, [] { instance().finish(/*is_child=*/false); },
                     [] { instance().finish(/*is_child=*/true); });
  }

  static ForkHandlers& instance() {
    static auto* const only = new ForkHandlers;  // NOLINT(*-owning-memory): it outlives `main`.
    return *only;
  }

  void prepare() {
    mutex_.lock();
    for (const Handler& handler : handlers_) {
      if (auto owner = handler.owner.lock())
        prepared_.emplace_back(std::move(owner), handler.prepare());
    }
  }

  void finish(bool is_child) {
    for (const auto& [owner, action] : std::exchange(prepared_, {})) {
      if (action) action(is_child);
    }
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::vector<Handler> handlers_;
  std::vector<std::pair<std::shared_ptr<const void>, Finish>> prepared_;
};

/// Gives each forked child a copy of whole pages of a shared mapping, as it gets of other memory.
inline void copy_on_fork(const std::shared_ptr<std::byte>& pages, std::size_t bytes) {
  // The parent makes the copy, since it could change the pages before the child had read them.
  ForkHandlers::add(pages, [start = pages.get(), bytes]() -> ForkHandlers::Finish {
    void* copy = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const bool has_copy = copy != MAP_FAILED;
    if (has_copy) std::memcpy(copy, start, bytes);
    return [=](bool is_child) {
      if (!is_child) {
        if (has_copy) ::munmap(copy, bytes);
      } else if (!has_copy ||
                 ::mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED) {
        // The child loses its access, so that it cannot read or undo the parent's changes.
        ::mprotect(start, bytes, PROT_NONE);
        warn(
            "a forked process cannot use the weights or gradients, since no memory was left for "
            "its copy");
      }
    };
  });
}

}  // namespace ddp::detail
