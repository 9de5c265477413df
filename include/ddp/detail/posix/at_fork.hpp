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

namespace ddp::detail {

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
    self.handlers_.push_back({std::move(owner), std::move(prepare)});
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
    for (auto handler = handlers_.rbegin(); handler != handlers_.rend(); ++handler) {
      if (auto owner = handler->owner.lock())
        prepared_.emplace_back(std::move(owner), handler->prepare());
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
    if (copy == MAP_FAILED) {
      // The child then loses its access, so that it cannot read the parent's changes.
      return [=](bool is_child) {
        if (is_child) ::mprotect(start, bytes, PROT_NONE);
      };
    }
    std::memcpy(copy, start, bytes);
    return [=](bool is_child) {
      if (is_child) {
        ::mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, start);
      } else {
        ::munmap(copy, bytes);
      }
    };
  });
}

}  // namespace ddp::detail
