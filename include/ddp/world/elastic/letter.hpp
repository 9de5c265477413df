/// What the members of an elastic job send each other, and its form on the wire.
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
#include "ddp/world/elastic/member.hpp"
#include "ddp/world/elastic/roll.hpp"
#include "ddp/world/heartbeat.hpp"

namespace ddp::detail {

/// How a member's part in a job has ended. Only the job's own ends are sent.
enum class Ending : std::uint32_t { none, finished, failed, left_out };  // NOLINT(*-enum-size)

/// A job admits newcomers until its roll has this version.
inline constexpr std::uint64_t max_roll_version = 60'000;

struct Letter {
  Report report{};
  Ending ending = Ending::none;
  std::string reason{};

  void append_to(std::vector<std::byte>& bytes) const {
    const std::string_view text = std::string_view{reason}.substr(0, max_failure_bytes);
    const Header header{report.sender,
                        report.version,
                        report.standing,
                        ending,
                        static_cast<std::uint32_t>(report.changes.size()),
                        static_cast<std::uint32_t>(text.size())};
    for (const std::span<const std::byte> part :
         {bytes_of(header), std::as_bytes(std::span{report.changes}),
          std::as_bytes(std::span{text})})
      bytes.insert(bytes.end(), part.begin(), part.end());
  }

  /// Removes the first letter from `bytes`, if it is whole. Throws if it is none.
  static std::optional<Letter> take_from(std::span<const std::byte>& bytes) {
    if (bytes.size() < sizeof(Header)) return std::nullopt;
    const auto header = read_as<Header>(bytes);
    if (header.standing > Standing::outvoted || header.ending > Ending::failed ||
        header.changes > 4 * max_roll_version || header.reason_bytes > max_failure_bytes)
      throw_garbled();
    const std::size_t text_start = sizeof header + header.changes * sizeof(Member);
    if (bytes.size() < text_start + header.reason_bytes) return std::nullopt;

    Letter letter{{header.sender, header.version, header.standing},
                  header.ending,
                  std::string(header.reason_bytes, ' ')};
    for (std::size_t i = 0; i < header.changes; ++i) {
      letter.report.changes.push_back(read_as<Member>(bytes.subspan(sizeof header), i));
      if (letter.report.changes.back().fate > Fate::dead) throw_garbled();
    }
    copy_bytes(bytes.subspan(text_start, header.reason_bytes), letter.reason.data());
    bytes = bytes.subspan(text_start + header.reason_bytes);
    return letter;
  }

 private:
  struct Header {
    MemberId sender;
    std::uint64_t version = 0;
    Standing standing{};
    Ending ending{};
    std::uint32_t changes = 0;
    std::uint32_t reason_bytes = 0;
  };

  static_assert(std::has_unique_object_representations_v<Header>, "it is sent as it is");

  [[noreturn]] static void throw_garbled() { throw_error("a peer sent a garbled list of ranks"); }
};

}  // namespace ddp::detail
