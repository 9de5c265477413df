#pragma once

#include <utility>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/transfer.hpp"

namespace ddp::detail {

DDP_DECL std::byte* add_frame(Bytes& message, std::uint64_t length) {
  const std::size_t start = message.size() + sizeof length;
  message.resize(start);
  copy_bytes(bytes_of(length), &message[start - sizeof length]);
  message.resize(start + length);
  return message.data() + start;
}

DDP_DECL std::vector<std::span<const std::byte>> split_frames(std::span<const std::byte> rest) {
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

struct ControlPlane::Header {
  Call call;
  std::uint64_t bytes = 0;

  void check_size() const {
    if (bytes <= max_message_bytes) return;
    throw_error(call, " would carry ", bytes, " bytes, and the world's limit is ",
                max_message_bytes, "; use a communicator for large arrays");
  }
};

DDP_DECL ControlPlane::ControlPlane(Supervisor& supervisor, std::vector<Link> links)
    : supervisor_{&supervisor}, links_{std::move(links)} {}

DDP_DECL ControlPlane::~ControlPlane() = default;

DDP_DECL ControlPlane::ByteSpan ControlPlane::combine(const Call& call, ByteSpan part, Fold fold) {
  const ScopedTimer timer{Activity::waiting};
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

DDP_DECL void ControlPlane::barrier(const Call& call) {
  combine(call, {}, [](Bytes& /*result*/, int /*rank*/, ByteSpan /*part*/) {});
}

DDP_DECL std::uint8_t ControlPlane::any(const Call& call, std::uint8_t flags) {
  const auto either = [](Bytes& total, int /*rank*/, ByteSpan part) { total[0] |= part[0]; };
  return read_as<std::uint8_t>(combine(call, bytes_of(flags), either));
}

DDP_DECL ControlPlane::ByteSpan ControlPlane::join(const Call& call, ByteSpan own) {
  return combine(call, own, [](Bytes& all, int /*rank*/, ByteSpan part) {
    all.insert(all.end(), part.begin(), part.end());
  });
}

DDP_DECL std::vector<ControlPlane::ByteSpan> ControlPlane::gather(const Call& call, ByteSpan own) {
  Bytes framed;
  copy_bytes(own, add_frame(framed, own.size()));
  return split_frames(join(call, framed));
}

DDP_DECL void ControlPlane::send(const Link& link, const Call& call, ByteSpan payload) {
  const Header header{call, payload.size()};
  header.check_size();
  message_.resize(sizeof header + payload.size());
  copy_bytes(bytes_of(header), message_.data());
  copy_bytes(payload, message_.data() + sizeof header);
  send_all(*supervisor_, link, message_);
}

DDP_DECL const Bytes& ControlPlane::receive(const Link& link, const Call& call, Bytes& payload) {
  Header header;
  receive_all(*supervisor_, link, writable_bytes_of(header));
  supervisor_->expect_same(call, link.peer, header.call);
  header.check_size();
  payload.resize(header.bytes);
  receive_all(*supervisor_, link, payload);
  return payload;
}

}  // namespace ddp::detail
