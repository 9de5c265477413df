#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <cstddef>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

namespace ddp::detail {

/// The shared pages of which a forked child gets a copy, as it does of ordinary memory.
class PagesCopiedOnFork {
 public:
  struct Pages {
    std::shared_ptr<std::byte> start;
    std::size_t bytes = 0;
    void* copy = MAP_FAILED;
  };

  static PagesCopiedOnFork& instance() {
    static auto* const only =
        new PagesCopiedOnFork;  // NOLINT(*-owning-memory): it outlives `main`.
    return *only;
  }

  std::list<Pages>::iterator add(Pages pages) {
    const std::lock_guard lock{mutex_};
    return all_.insert(all_.end(), std::move(pages));
  }

  void remove(std::list<Pages>::iterator pages) {
    const std::lock_guard lock{mutex_};
    all_.erase(pages);
  }

 private:
  PagesCopiedOnFork() {
    ::pthread_atfork([] { instance().copy(); }, [] { instance().end_fork(/*is_child=*/false); },
                     [] { instance().end_fork(/*is_child=*/true); });
  }

  /// It runs in the parent, which could change the pages before the child had copied them.
  void copy() {
    mutex_.lock();
    for (Pages& pages : all_) {
      pages.copy =
          ::mmap(nullptr, pages.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (pages.copy != MAP_FAILED) std::memcpy(pages.copy, pages.start.get(), pages.bytes);
    }
  }

  /// A child that has got no copy loses its access, so that it cannot read the parent's changes.
  void end_fork(bool is_child) {
    for (const Pages& pages : all_) {
      if (pages.copy == MAP_FAILED) {
        if (is_child) ::mprotect(pages.start.get(), pages.bytes, PROT_NONE);
      } else if (is_child) {
        ::mremap(pages.copy, pages.bytes, pages.bytes, MREMAP_MAYMOVE | MREMAP_FIXED,
                 pages.start.get());
      } else {
        ::munmap(pages.copy, pages.bytes);
      }
    }
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::list<Pages> all_;
};

/// Returns `start`, which must be whole pages of a shared mapping. While the result has an owner,
/// `fork` copies those pages for the child.
inline std::shared_ptr<std::byte> copy_on_fork(std::shared_ptr<std::byte> start,
                                               std::size_t bytes) {
  const auto pages = PagesCopiedOnFork::instance().add({std::move(start), bytes});
  return {pages->start.get(),
          [pages](std::byte* /*start*/) { PagesCopiedOnFork::instance().remove(pages); }};
}

}  // namespace ddp::detail
