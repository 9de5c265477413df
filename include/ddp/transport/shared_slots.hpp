#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/posix/mapping.hpp"
#include "ddp/device/memory.hpp"

namespace ddp::detail {

/// Tells another process of the machine where a message lies.
struct SlotAddress {
  /// The path of a `MemoryFile`, with zeros after it.
  std::array<char, 64> file{};
  std::uint64_t offset = 0;
};

/// A slot starts with a flag that the writer sets and the reader clears. The message follows.
inline std::atomic<std::uint32_t>& is_slot_full(std::byte* slot) {
  return *reinterpret_cast<std::atomic<std::uint32_t>*>(slot);
}
inline constexpr std::size_t slot_header_bytes = Memory::alignment;

/// The writer's side of messages in shared memory. It never waits for the reader, and has no more
/// slots of similar size than were ever unread at once.
class SlotWriter {
 public:
  /// Lets `fill` write a message of `bytes` bytes.
  SlotAddress write(std::size_t bytes, const auto& fill) {
    Slot& slot = unread_.emplace_back(take(bytes + slot_header_bytes));
    const File& file = files_[slot.file];
    if (slot.reserved < bytes + slot_header_bytes) {
      file.file.reserve(slot.offset, bytes + slot_header_bytes);
      reserved_ +=
          bytes + slot_header_bytes - std::exchange(slot.reserved, bytes + slot_header_bytes);
    }
    fill(start_of(slot) + slot_header_bytes);
    is_slot_full(start_of(slot)).store(1, std::memory_order_release);
    SlotAddress address{.offset = slot.offset};
    file.path.copy(address.file.data(), address.file.size() - 1);
    return address;
  }

  /// Returns the memory that the slots take.
  [[nodiscard]] std::size_t bytes() const { return reserved_; }

 private:
  struct File {
    MemoryFile file;
    std::string path = file.path();
    std::shared_ptr<std::byte> start = file.map();
  };
  struct Slot {
    std::size_t file = 0;
    std::size_t offset = 0;
    std::size_t capacity = 0;
    /// Only this many of its bytes have pages.
    std::size_t reserved = 0;
  };
  struct SizeClass {
    std::size_t slots = 0;
    std::vector<Slot> free;
  };

  [[nodiscard]] std::byte* start_of(const Slot& slot) const {
    return files_[slot.file].start.get() + slot.offset;
  }

  Slot take(std::size_t bytes) {
    for (; !unread_.empty() &&
           is_slot_full(start_of(unread_.front())).load(std::memory_order_acquire) == 0;
         unread_.pop_front())
      classes_[unread_.front().capacity].free.push_back(unread_.front());
    const std::size_t capacity = std::bit_ceil(bytes);
    SizeClass& own = classes_[capacity];
    if (own.free.empty()) {  // The slots double, so that they need few file descriptors.
      const std::size_t more = own.slots + 1;
      files_.push_back({MemoryFile::create(more * capacity)});
      for (std::size_t i = more; i-- > 0;)
        own.free.push_back({files_.size() - 1, i * capacity, capacity});
      own.slots += more;
    }
    const Slot slot = own.free.back();
    own.free.pop_back();
    return slot;
  }

  std::deque<File> files_;
  std::map<std::size_t, SizeClass> classes_;  // By capacity.
  std::deque<Slot> unread_;                   // The oldest comes first.
  std::size_t reserved_ = 0;
};

/// The reader's side of one `SlotWriter`.
class SlotReader {
 public:
  /// Returns the start of a message. The writer may reuse its slot once the last owner is gone.
  std::shared_ptr<std::byte> open(const SlotAddress& address) {
    const std::string path = address.file.data();
    std::shared_ptr<std::byte>& file = files_[path];
    if (!file) file = MemoryFile::open(path).map();
    std::byte* slot = file.get() + address.offset;
    static_cast<void>(is_slot_full(slot).load(std::memory_order_acquire));
    return {slot + slot_header_bytes, [file, slot](std::byte* /*message*/) {
              is_slot_full(slot).store(0, std::memory_order_release);
            }};
  }

 private:
  std::map<std::string, std::shared_ptr<std::byte>> files_;
};

}  // namespace ddp::detail
