#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/child_process.hpp"
#include "ddp/detail/posix/machine.hpp"
#include "ddp/detail/posix/mapping.hpp"
#include "ddp/detail/posix/stop_signal.hpp"
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/world/elastic/enlistment.hpp"
#include "ddp/world/elastic/service.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/rank_function.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// The members of an elastic job as processes of this machine. Those still running end with this
/// object.
///
/// It kills a process that has been stopped for the timeout, before the others would drop it. They
/// then know that it is dead, and need no majority.
class LocalElasticJob {
 public:
  LocalElasticJob(const LaunchOptions& options, int restarts, StopSignal& notice,
                  FunctionRef<int(World&)> body)
      : options_{options},
        notice_{&notice},
        body_{body},
        places_(static_cast<std::size_t>(options.ranks)),
        records_{map_memory(places_.size() * sizeof(Record), MAP_SHARED | MAP_ANONYMOUS)},
        door_listener_{try_to_listen({})},
        door_{Credentials::of("door", random_digest()),
              "its launcher",
              {SocketAddress::of(door_listener_).value_or(SocketAddress{})},
              [this] { return door_listener_.duplicate(); }} {
    std::vector<Enlistment> founders;
    std::vector<Member> known;
    known.reserve(places_.size());
    for (std::uint32_t rank = 0; rank < places_.size(); ++rank)
      known.push_back(founders.emplace_back(Enlistment::of({.id = {.first_rank = rank}})).self);
    for (std::size_t rank = 0; rank < places_.size(); ++rank) {
      record(rank).is_member = true;
      start(rank, [&](Service& service) {
        Enlistment own = std::move(founders[rank]);
        founders.clear();
        own.known = known;
        own.restarts = restarts;
        return service.serve(std::move(own));
      });
    }
  }

  LocalElasticJob(const LocalElasticJob&) = delete;
  LocalElasticJob& operator=(const LocalElasticJob&) = delete;
  ~LocalElasticJob() = default;

  /// Waits until the job has ended, and its processes have or their grace has. Prints a failure.
  int finish() {
    for (LapTimer timer; count_running() > 0; std::this_thread::sleep_for(nap)) {
      if (since_end_ && since_end_->elapsed() > options_.grace) break;
      pass_notice_on();
      const Seconds lap = timer.lap(10 * nap);
      for (std::size_t place = 0; place < places_.size(); ++place) look_at(place, lap);
    }
    pass_notice_on();
    return announce_end(status_, cause_);
  }

  /// The signal by which this process was given notice, or 0.
  [[nodiscard]] int notice() const { return notice_signal_; }

 private:
  static constexpr Seconds nap = std::chrono::milliseconds{10};

  /// What a process leaves for the launcher, in memory that they share.
  struct Record {
    /// Whether it is a founder, or has been in a generation.
    std::atomic<bool> is_member;
    Ending ending;
    int status;
    std::array<char, max_failure_bytes + 1> reason;
  };

  struct Place {
    std::optional<ChildProcess> process;
    Seconds stopped_for{};
  };

  Record& record(std::size_t place) { return reinterpret_cast<Record*>(records_.get())[place]; }

  void start(std::size_t place, FunctionRef<Service::Result(Service&)> serve) {
    Record& own = record(place);
    own.ending = Ending::none;
    const auto as_member = [&](World& world) {
      own.is_member = true;
      return body_(world);
    };
    places_[place].stopped_for = {};
    places_[place].process.emplace([&] {
      notice_->leave_to_parent();
      keep_nccl_on_loopback();
      Service::Result result;
      try {
        Service service{options_,
                        {options_.min_ranks, 1.5 * options_.timeout, /*is_forked=*/true},
                        door_,
                        as_member};
        result = serve(service);
      } catch (...) {
        result = {Ending::left_out, EXIT_FAILURE, describe_current_exception("a new rank")};
      }
      own.status = result.status;
      own.reason[result.reason.copy(own.reason.data(), max_failure_bytes)] = '\0';
      own.ending = result.ending;
      return result.status;
    });
  }

  [[nodiscard]] std::int64_t count_running() const {
    return std::count_if(places_.begin(), places_.end(),
                         [](const Place& place) { return place.process.has_value(); });
  }

  void pass_notice_on() {
    const int signal = notice_->take();
    if (signal == 0) return;
    notice_signal_ = signal;
    for (const Place& place : places_) {
      if (place.process) place.process->send(signal);
    }
  }

  void look_at(std::size_t place, Seconds lap) {
    auto& [process, stopped_for] = places_[place];
    if (!process) return;
    const std::optional<ChildProcess::Exit> exit = process->reap();
    stopped_for = process->is_stopped() ? stopped_for + lap : Seconds{};
    const bool is_frozen = stopped_for > options_.timeout;
    if (!exit && !is_frozen) return;
    const std::string who = concat("process ", process->id());
    process.reset();

    const Record& left = record(place);
    if (left.ending == Ending::finished) return end(0, {});
    if (left.ending == Ending::failed) return end(left.status, left.reason.data());
    if (left.ending == Ending::left_out) return replace(place, EXIT_FAILURE, left.reason.data());
    if (!exit) {
      return replace(place, EXIT_FAILURE,
                     concat(who, " was stopped for ", options_.timeout.count(), " s, and killed"));
    }
    const std::string cause = concat(who, " ", describe_sudden_end(*exit));
    // The survivors may have finished before this death was seen.
    if (since_end_ && status_ == 0) return warn(cause);
    replace(place, exit->as_failure(), cause);
  }

  void replace(std::size_t place, int status, const std::string& cause) {
    if (since_end_) return;
    record(place).is_member = false;
    bool has_member = false;
    for (std::size_t other = 0; other < places_.size(); ++other)
      has_member = has_member || record(other).is_member;
    if (has_member && replaced_ < options_.replacements && notice_signal_ == 0) {
      ++replaced_;
      start(place, [](Service& service) { return service.join({}, std::nullopt); });
    }
    if (has_member && count_running() >= options_.min_ranks) {
      warn(cause);
    } else {
      end(status, concat(cause, ", which leaves fewer than the ", options_.min_ranks,
                         " ranks that the job needs"));
    }
  }

  /// A rank that has finished speaks for all. Else a status of the program's own counts most.
  void end(int status, std::string cause) {
    if (since_end_ && (status_ == 0 || status == EXIT_FAILURE)) return;
    if (!since_end_) since_end_.emplace();
    status_ = status;
    cause_ = std::move(cause);
  }

  LaunchOptions options_;
  StopSignal* notice_;
  FunctionRef<int(World&)> body_;
  std::vector<Place> places_;
  std::shared_ptr<std::byte> records_;
  FileDescriptor door_listener_;
  Door door_;
  int notice_signal_ = 0;
  std::int64_t replaced_ = 0;
  std::optional<Stopwatch> since_end_;
  int status_ = 0;
  std::string cause_;
};

}  // namespace ddp::detail
