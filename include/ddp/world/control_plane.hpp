#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/transfer.hpp"

namespace ddp::detail {

using Bytes = std::vector<std::byte>;

/// Adds a part to a message, behind its length. Returns where to write the part.
inline std::byte* add_frame(Bytes& message, std::uint64_t length) {
  const std::size_t start = message.size() + sizeof length;
  message.resize(start);
  copy_bytes(bytes_of(length), &message[start - sizeof length]);
  message.resize(start + length);
  return message.data() + start;
}

/// The parts of a message in which each stands behind its length.
inline std::vector<std::span<const std::byte>> split_frames(std::span<const std::byte> rest) {
  constexpr std::size_t prefix = sizeof(std::uint64_t);
  std::vector<std::span<const std::byte>> parts;
  while (!rest.empty()) {
    if (rest.size() < prefix || read_as<std::uint64_t>(rest) > rest.size() - prefix)
      throw_error("a peer sent a message that is cut short");
    parts.push_back(rest.subspan(prefix, read_as<std::uint64_t>(rest)));
    rest = rest.subspan(prefix + parts.back().size());
  }
  return parts;
}

/// The world's own collective, for small and exact data on the host: every rank sends its part to
/// the hub, which folds the parts in rank order and sends the result back. Once its buffers have
/// grown to a message's size, it allocates nothing.
class ControlPlane {
 public:
  static constexpr std::size_t max_message_bytes = std::size_t{1} << 30U;

  /// Runs on the hub only. `result` starts as the hub's own part.
  using Fold = FunctionRef<void(Bytes& result, int rank, std::span<const std::byte> part)>;

  ControlPlane(Supervisor& supervisor, std::vector<Link> links)
      : supervisor_{&supervisor}, links_{std::move(links)} {}

  /// The result is valid until the next call.
  std::span<const std::byte> combine(const Call& call, std::span<const std::byte> part, Fold fold) {
    const ScopedTimer spell{Activity::waiting};
    supervisor_->enter(call);
    if (in_use_.test_and_set()) {
      supervisor_->fail(concat(supervisor_->name(), " called ", call,
                               " while another of its threads was in a call of the same world"));
    }
    supervisor_->guard([&] {
      if (supervisor_->rank() == 0) {
        result_.assign(part.begin(), part.end());
        for (const Link& link : links_) fold(result_, link.peer, receive(link, call, message_));
        for (const Link& link : links_) send(link, call, result_);
      } else {
        send(links_.front(), call, part);
        receive(links_.front(), call, result_);
      }
    });
    in_use_.clear();
    return result_;
  }

  /// Returns when every rank has made this call.
  void barrier(const Call& call) {
    combine(call, {}, [](Bytes& /*result*/, int /*rank*/, std::span<const std::byte> /*part*/) {});
  }

  /// The flags that are set on any rank.
  std::uint8_t any(const Call& call, std::uint8_t flags) {
    const auto either = [](Bytes& total, int /*rank*/, std::span<const std::byte> part) {
      total.front() |= part.front();
    };
    return read_as<std::uint8_t>(combine(call, bytes_of(flags), either));
  }

  /// All ranks' parts end to end, in rank order, until the next call.
  std::span<const std::byte> join(const Call& call, std::span<const std::byte> own) {
    return combine(call, own, [](Bytes& all, int /*rank*/, std::span<const std::byte> part) {
      all.insert(all.end(), part.begin(), part.end());
    });
  }

  /// Every rank's part, by rank, until the next call. Each travels behind its length.
  std::vector<std::span<const std::byte>> gather(const Call& call, std::span<const std::byte> own) {
    Bytes framed;
    copy_bytes(own, add_frame(framed, own.size()));
    return split_frames(join(call, framed));
  }

 private:
  struct Header {
    Call call;
    std::uint64_t bytes = 0;
  };

  static void check_size(const Header& header) {
    if (header.bytes <= max_message_bytes) return;
    throw_error(header.call, " would carry ", header.bytes, " bytes, and the world's limit is ",
                max_message_bytes, "; use a communicator for large arrays");
  }

  void send(const Link& link, const Call& call, std::span<const std::byte> payload) {
    const Header header{call, payload.size()};
    check_size(header);
    message_.resize(sizeof header + payload.size());
    copy_bytes(bytes_of(header), message_.data());
    copy_bytes(payload, message_.data() + sizeof header);
    send_all(*supervisor_, link, message_);
  }

  const Bytes& receive(const Link& link, const Call& call, Bytes& payload) {
    Header header;
    receive_all(*supervisor_, link, writable_bytes_of(header));
    supervisor_->expect_same(call, link.peer, header.call);
    check_size(header);
    payload.resize(header.bytes);
    receive_all(*supervisor_, link, payload);
    return payload;
  }

  Supervisor* supervisor_;
  std::vector<Link> links_;
  Bytes message_;
  Bytes result_;
  std::atomic_flag in_use_;
};

}  // namespace ddp::detail
