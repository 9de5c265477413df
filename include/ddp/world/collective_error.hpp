#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "ddp/detail/text.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/payload.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Collective. If any rank has a complaint, every rank throws the lowest such rank's. The ranks
/// stay in step, so the world remains usable.
inline void agree_on_error(World& world, const Call& call, std::string_view complaint) {
  const auto keep_first = [](Bytes& first, int /*rank*/, std::span<const std::byte> next) {
    if (first.empty()) first.assign(next.begin(), next.end());
  };
  const auto first =
      control_plane_of(world).combine(call, std::as_bytes(std::span{complaint}), keep_first);
  if (!first.empty()) throw CommonError{decode<std::string>(first)};
}

/// Collective. Returns `make()`, unless that throws on some rank: then every rank throws.
template <std::invocable Make>
auto run_on_all_ranks(World& world, const Call& call, Make make) {
  std::optional<std::invoke_result_t<Make>> result;
  std::string complaint;
  try {
    result.emplace(make());
  } catch (...) {
    complaint = describe_current_exception(supervisor_of(world).name());
  }
  agree_on_error(world, call, complaint);
  return std::move(result).value();
}

/// Removes the first line from `text`, and returns it.
inline std::string_view take_line(std::string_view& text) {
  if (text.empty()) return "nothing more";
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(text.size(), line.size() + 1));
  return line;
}

/// Collective. Every rank throws, with the first line that differs, unless all give the same text.
inline void require_same_text(World& world, const Call& call, const std::string& text) {
  const std::string reference = world.broadcast(text);
  std::string complaint;
  std::string_view theirs = reference;
  std::string_view ours = text;
  while (complaint.empty() && !(theirs.empty() && ours.empty())) {
    const std::string_view expected = take_line(theirs);
    if (const std::string_view found = take_line(ours); found != expected) {
      const Supervisor& supervisor = supervisor_of(world);
      complaint = concat("the ranks differ: ", supervisor.topology().describe(0), " has ", expected,
                         ", but ", supervisor.name(), " has ", found);
    }
  }
  agree_on_error(world, call, complaint);
}

}  // namespace ddp::detail
