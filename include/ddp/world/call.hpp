#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/data_type.hpp"

namespace ddp::detail {

/// The name of a collective call. It is stored inline, so that it can be sent to a peer.
class CallName {
 public:
  constexpr CallName() = default;

  template <std::size_t Size>
  constexpr CallName(const char (&name)[Size]) {  // NOLINT(*-explicit-constructor, *-c-arrays)
    static_assert(Size <= capacity);
    for (std::size_t i = 0; i < Size; ++i) characters_[i] = name[i];
  }

  [[nodiscard]] std::string_view view() const {
    const std::string_view padded{characters_.data(), capacity};
    return padded.substr(0, padded.find('\0'));
  }

  friend bool operator==(const CallName&, const CallName&) = default;

 private:
  static constexpr std::size_t capacity = 22;
  std::array<char, capacity> characters_{};
};

/// The signature of a collective call. Ranks that are in step make equal calls.
struct Call {
  static constexpr int unstated = -1;
  static constexpr int any_count = -2;
  /// These values of `object` mark an outer world's call in a group's log, and the reverse.
  static constexpr int outside_group = -1;
  static constexpr int inside_group = -2;

  CallName name{};
  DataType type{};
  std::int64_t count = unstated;
  /// The root of a broadcast, or the peer of a send or a receive.
  std::int32_t root = unstated;
  /// The trainer or communicator that was called, or 0 for the world itself.
  std::int32_t object = 0;

  friend bool operator==(const Call&, const Call&) = default;
};
static_assert(std::has_unique_object_representations_v<Call>, "a Call is sent as it is");

/// The last call of every rank that ends normally.
inline constexpr Call exit_call{.name = "exit"};

inline constexpr CallName send_name = "send";

DDP_DECL void append(std::string& text, const Call& call);

/// Returns the root of a broadcast. Throws unless it is a rank of a world of `size` ranks.
DDP_DECL int checked_root(std::int64_t root, int size);

/// While this lives, the thread's collective calls count as parts of a larger call, and are left
/// out of the call log. Buckets need that: they are reduced beside the closure, so their position
/// among the closure's own calls would depend on timing.
class UnloggedCalls {
 public:
  UnloggedCalls() { ++depth; }
  UnloggedCalls(const UnloggedCalls&) = delete;
  UnloggedCalls& operator=(const UnloggedCalls&) = delete;
  ~UnloggedCalls() { --depth; }

  static bool active() { return depth > 0; }

 private:
  static inline thread_local int depth = 0;
};

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/world/impl/call.ipp"
#endif
