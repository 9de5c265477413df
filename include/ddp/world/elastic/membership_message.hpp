#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/error.hpp"
#include "ddp/world/elastic/membership_protocol.hpp"
#include "ddp/world/heartbeat.hpp"

namespace ddp::detail {

/// Why a member has left its job. `evicted` concerns only that member, and is never sent.
enum class MemberExit : std::uint32_t { none, finished, failed, evicted };  // NOLINT(*-enum-size)

/// A job accepts joins until its member list has this version.
inline constexpr std::uint64_t max_view_version = 60'000;

/// What the members of an elastic job send each other: a report, or the end of the job.
struct MembershipMessage {
  MembershipReport report{};
  MemberExit exit = MemberExit::none;
  std::string reason{};

  void append_to(std::vector<std::byte>& bytes) const {
    const std::string_view text = std::string_view{reason}.substr(0, max_failure_bytes);
    const Header header{report.sender,
                        report.version,
                        report.quorum,
                        exit,
                        static_cast<std::uint32_t>(report.changes.size()),
                        static_cast<std::uint32_t>(text.size())};
    for (const std::span<const std::byte> part :
         {bytes_of(header), std::as_bytes(std::span{report.changes}),
          std::as_bytes(std::span{text})})
      bytes.insert(bytes.end(), part.begin(), part.end());
  }

  /// Removes the first message from `bytes`, if it is complete. Throws if it is malformed.
  static std::optional<MembershipMessage> take_from(std::span<const std::byte>& bytes) {
    if (bytes.size() < sizeof(Header)) return std::nullopt;
    const auto header = read_as<Header>(bytes);
    if (header.quorum > Quorum::lost || header.exit > MemberExit::failed ||
        header.changes > 4 * max_view_version || header.reason_bytes > max_failure_bytes)
      throw_garbled();
    const std::size_t text_start = sizeof header + header.changes * sizeof(Member);
    if (bytes.size() < text_start + header.reason_bytes) return std::nullopt;

    MembershipMessage message{{header.sender, header.version, header.quorum},
                              header.exit,
                              std::string(header.reason_bytes, ' ')};
    for (std::size_t i = 0; i < header.changes; ++i) {
      message.report.changes.push_back(read_as<Member>(bytes.subspan(sizeof header), i));
      if (message.report.changes.back().liveness > Liveness::dead) throw_garbled();
    }
    copy_bytes(bytes.subspan(text_start, header.reason_bytes), message.reason.data());
    bytes = bytes.subspan(text_start + header.reason_bytes);
    return message;
  }

 private:
  struct Header {
    MemberId sender;
    std::uint64_t version = 0;
    Quorum quorum{};
    MemberExit exit{};
    std::uint32_t changes = 0;
    std::uint32_t reason_bytes = 0;
  };

  static_assert(std::has_unique_object_representations_v<Header>, "it is sent as it is");

  [[noreturn]] static void throw_garbled() { throw_error("a peer sent a garbled list of ranks"); }
};

}  // namespace ddp::detail
