#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/posix/mapping.hpp"

namespace ddp::detail {

/// Keeps the addresses of freed mappings inaccessible while it lives. A use after free then stops
/// the process at the faulty line with a message, instead of changing other data.
class GuardPages {
 public:
  /// Protects `block` once its last owner has gone. It does nothing unless `map_memory` made the
  /// block. `message` must be a whole line.
  void guard_when_freed(const std::shared_ptr<std::byte>& block, std::string message) const {
    auto* const unmap = std::get_deleter<Unmap>(block);
    if (unmap == nullptr) return;
    const std::lock_guard lock{table().mutex};  // Ranks that are threads share mappings.
    unmap->take_over = [weak = std::weak_ptr{ranges_},
                        text = std::move(message)](std::span<std::byte> pages) {
      const std::shared_ptr<Ranges> ranges = weak.lock();
      return ranges && ranges->add(pages, text);
    };
  }

 private:
  struct Table {
    std::mutex mutex;
    /// Maps the end of each range to its start and its message.
    std::map<const std::byte*, std::pair<const std::byte*, std::string>> ranges;
    struct sigaction previous{};
  };

  class Ranges {
   public:
    Ranges() = default;
    Ranges(const Ranges&) = delete;
    Ranges& operator=(const Ranges&) = delete;

    ~Ranges() {
      const std::lock_guard lock{table().mutex};
      for (const std::span<std::byte> pages : all_) {
        table().ranges.erase(pages.data() + pages.size());
        ::munmap(pages.data(), pages.size());
      }
    }

    bool add(std::span<std::byte> pages, const std::string& message) {
      if (::mmap(pages.data(), pages.size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
                 0) == MAP_FAILED)
        return false;
      const std::lock_guard lock{table().mutex};
      all_.push_back(pages);
      table().ranges[pages.data() + pages.size()] = {pages.data(), message};
      install_handler();
      return true;
    }

   private:
    std::vector<std::span<std::byte>> all_;
  };

  /// The table is never destroyed, since a static trainer may outlive it.
  static Table& table() {
    static auto* const only = new Table;  // NOLINT(*-owning-memory, *-non-const-global-variables)
    return *only;
  }

  static void install_handler() {
    struct sigaction action{};
    ::sigaction(SIGSEGV, nullptr, &action);
    if (action.sa_sigaction == explain_fault) return;
    table().previous = std::exchange(action, {});
    action.sa_sigaction = explain_fault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    ::sigaction(SIGSEGV, &action, nullptr);
  }

  /// Prints the message of a guarded address. It then restores the previous handler, so that the
  /// access faults again for the program's own handler or for a core dump.
  static void explain_fault(int signal, siginfo_t* details, void* /*context*/) {
    const auto* address = static_cast<const std::byte*>(details->si_addr);
    if (const std::unique_lock lock{table().mutex, std::try_to_lock}) {
      const auto found = table().ranges.upper_bound(address);
      if (found != table().ranges.end() && found->second.first <= address) {
        const std::string& message = found->second.second;
        [[maybe_unused]] const auto written =
            ::write(STDERR_FILENO, message.data(), message.size());
      }
    }
    const struct sigaction previous = std::exchange(table().previous, {});
    ::sigaction(signal, &previous, nullptr);
    if (details->si_code <= 0) static_cast<void>(std::raise(signal));  // It came from `kill`.
  }

  std::shared_ptr<Ranges> ranges_ = std::make_shared<Ranges>();
};

}  // namespace ddp::detail
