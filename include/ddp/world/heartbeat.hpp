#pragma once

#include <poll.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/socket.hpp"
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/link.hpp"

namespace ddp::detail {

/// The only message of the failure detector. It holds the sender's whole state.
struct Heartbeat {
  CallProgress progress{};
  /// Rank 0 sets this to the receiver's partner, or else to the rank with the fewest calls.
  RankProgress awaited{};
  /// It is 1 if the sender is stalled. See `StallTimer`.
  std::uint64_t is_stalled = 0;
  /// The length of the failure message that follows, or 0 if the job has not failed.
  std::uint64_t failure_bytes = 0;
};

inline constexpr std::size_t max_failure_bytes = 4096;

/// One end of a stream of heartbeats, and the last one that it has received. It never blocks.
class HeartbeatLink {
 public:
  explicit HeartbeatLink(Link link) : link_{std::move(link)} {}

  /// Skips the heartbeat if the peer has stopped answering. So the socket of a stopped peer never
  /// fills, and always has room for the heartbeat that reports an exit or a failure.
  void send_periodic(const Heartbeat& beat) {
    if (unanswered_ == max_unanswered) return;
    ++unanswered_;
    send(beat, {});
  }

  void send(Heartbeat beat, std::string_view failure) const {
    failure = failure.substr(0, max_failure_bytes);
    beat.failure_bytes = failure.size();
    Frame frame;
    copy_bytes(bytes_of(beat), frame.data());
    copy_bytes(std::as_bytes(std::span{failure}), frame.data() + sizeof beat);
    send_some(link_.socket, std::span{frame}.first(sizeof beat + failure.size()));
  }

  /// Reads whatever has arrived. `waited` is the time since the last call.
  void receive(Seconds waited) {
    silence_ += waited;
    while (is_open()) {
      const Moved moved = receive_some(link_.socket, missing_part());
      if (!moved) link_.socket = {};
      if (!moved || *moved == 0) return;
      received_ += *moved;
      if (missing_part().empty()) take_frame();
    }
  }

  [[nodiscard]] int peer() const { return link_.peer; }
  [[nodiscard]] bool is_open() const { return link_.socket.is_open(); }
  [[nodiscard]] bool is_delivering() const { return detail::is_delivering(link_.socket); }
  [[nodiscard]] pollfd condition() const { return readable(link_.socket); }
  [[nodiscard]] Seconds silence() const { return silence_; }
  [[nodiscard]] const Heartbeat& latest() const { return latest_; }
  [[nodiscard]] bool has_finished() const { return latest_.progress.last == exit_call; }
  /// Returns the failure that the peer has reported, or an empty string.
  [[nodiscard]] const std::string& failure() const { return failure_; }

 private:
  using Frame = std::array<std::byte, sizeof(Heartbeat) + max_failure_bytes>;
  static constexpr int max_unanswered = 8;

  std::span<std::byte> missing_part() {
    std::size_t length = sizeof(Heartbeat);
    if (received_ >= length) {
      length += std::min<std::size_t>(read_as<Heartbeat>(frame_).failure_bytes, max_failure_bytes);
    }
    return std::span{frame_}.subspan(received_, length - received_);
  }

  void take_frame() {
    latest_ = read_as<Heartbeat>(frame_);
    if (const auto text = std::span{frame_}.first(received_).subspan(sizeof latest_);
        !text.empty()) {
      failure_.resize(text.size());
      copy_bytes(text, failure_.data());
    }
    received_ = 0;
    unanswered_ = 0;
    silence_ = {};
  }

  Link link_;
  Frame frame_{};
  std::size_t received_ = 0;
  int unanswered_ = 0;
  Seconds silence_{};
  Heartbeat latest_;
  std::string failure_;
};

}  // namespace ddp::detail
