#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "ddp/detail/data_type.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/world/topology.hpp"

namespace ddp::detail {

/// The name of a collective call, stored inline so that it can travel.
class CallName {
 public:
  constexpr CallName() = default;

  template <std::size_t Size>
  constexpr CallName(const char (&name)[Size]) {  // NOLINT(*-explicit-constructor, *-c-arrays)
    static_assert(Size <= capacity);
    std::copy_n(std::begin(name), Size, characters_.begin());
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

/// What identifies a collective call. Ranks that are in step make equal calls.
struct Call {
  static constexpr int unstated = -1;
  static constexpr int any_count = -2;
  /// Values of `object`, for a call of the world that a group came from, and the reverse.
  static constexpr int outside_group = -1;
  static constexpr int inside_group = -2;

  CallName name{};
  DataType type{};
  std::int64_t count = unstated;
  /// Or the peer, of a send or a receive.
  std::int32_t root = unstated;
  /// Which of a world's trainers and communicators was called; 0 for the world itself.
  std::int32_t object = 0;

  friend bool operator==(const Call&, const Call&) = default;
};
static_assert(std::has_unique_object_representations_v<Call>, "a Call is sent as it is");

/// The last call of every rank that ends in good order.
inline constexpr Call exit_call{.name = "exit"};

inline constexpr CallName send_name = "send";

inline void append(std::string& text, const Call& call) {
  text += call.name.view();
  if (call.count == Call::any_count) text += concat("(array of ", call.type, ")");
  if (call.count >= 0) text += concat("(", call.count, " x ", call.type, ")");
  if (call.root != Call::unstated)
    text += concat(call.name == send_name ? " to rank " : " from rank ", call.root);
  if (call.object == Call::outside_group) text += " outside the group";
  if (call.object == Call::inside_group) text += " of a group";
}

inline std::string describe_mismatch(const Topology& topology, int rank, const Call& call,
                                     int other_rank, const Call& other_call) {
  const bool look_alike = concat(call) == concat(other_call);
  const auto side = [&](int who, const Call& what) {
    if (what == exit_call) return concat(topology.describe(who), " has finished");
    const std::string object = look_alike ? concat(" on object ", what.object) : "";
    return concat(topology.describe(who), " called ", what, object);
  };
  const std::string ours = side(rank, call);
  const std::string theirs = side(other_rank, other_call);
  return concat("the ranks made different calls: ", rank < other_rank ? ours : theirs, ", but ",
                rank < other_rank ? theirs : ours);
}

}  // namespace ddp::detail
