#include "tests/cuda/model/nccl/member.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/posix/mapping.hpp"

#include "tests/cuda/model/fault.hpp"

namespace cuda_model {

constexpr int max_ranks = 8;

struct Member::Seat {
  enum class Stage : std::uint8_t { absent, present, leaving, aborted };

  std::atomic<Stage> stage;
  std::size_t gpu;
  /// How many collectives this rank has posted its input for, and made its output of.
  std::atomic<std::uint64_t> posted;
  std::atomic<std::uint64_t> finished;
  /// Whether `input` holds a send that its peer has yet to take.
  std::array<std::atomic<bool>, max_ranks> has_parcel_for;
  Signature signature;
  alignas(std::max_align_t) std::array<std::byte, std::size_t{8} << 20U> input;
};

namespace {

using ddp::detail::MemoryFile;

std::map<std::string, MemoryFile>& meeting_places() {
  static auto& files =
      *new std::map<std::string, MemoryFile>;  // NOLINT(*-non-const-global-variables)
  return files;
}

}  // namespace

ncclUniqueId Member::make_id() {
  MemoryFile file = MemoryFile::create(max_ranks * sizeof(Seat));
  const std::string path = file.path();
  meeting_places().emplace(path, std::move(file));
  ncclUniqueId id{};
  path.copy(&id.internal[1], sizeof id.internal - 2);  // It starts with a 0, since it is no string.
  return id;
}

Member::Member(const ncclUniqueId& id, int rank, int ranks, std::size_t gpu)
    : path_{&id.internal[1]}, table_{MemoryFile::open(path_).map()}, rank_{rank}, ranks_{ranks} {
  if (ranks > max_ranks) fault("more than ", max_ranks, " ranks are not modelled");
  if (own().stage != Seat::Stage::absent) fault("an id of NCCL's was used twice");
  own().gpu = gpu;
}

Member::~Member() {
  if (rank_ == 0) meeting_places().erase(path_);
}

std::span<Member::Seat> Member::seats() const {
  return {reinterpret_cast<Seat*>(table_.get()), static_cast<std::size_t>(ranks_)};
}

Member::Seat& Member::own() const { return seats()[static_cast<std::size_t>(rank_)]; }

void Member::arrive() { own().stage = Seat::Stage::present; }

ncclResult_t Member::connection() const {
  if (std::ranges::any_of(seats(),
                          [](const Seat& seat) { return seat.stage == Seat::Stage::absent; })) {
    return ncclInProgress;
  }
  return std::ranges::count(seats(), own().gpu, &Seat::gpu) > 1 ? ncclInvalidUsage : ncclSuccess;
}

std::array<Task, 2> Member::tasks_for(const Collective& collective, NcclFailure failure,
                                      AddressSpace& memory) {
  if (collective.signature.kind == Signature::Kind::send) return tasks_for_send(collective, memory);
  if (collective.signature.kind == Signature::Kind::receive)
    return tasks_for_receive(collective, memory);
  const std::shared_ptr<Member> self = shared_from_this();
  const std::uint64_t number = ++issued_;
  const bool hangs = failure != NcclFailure::none && failure != NcclFailure::corruption;
  if (failure == NcclFailure::broken_link) error_ = ncclSystemError;
  if (failure == NcclFailure::remote_failure) error_ = ncclRemoteError;

  const auto once_all = [=](std::atomic<std::uint64_t> Seat::* counter, std::uint64_t count) {
    return [=] {
      const auto has_come = [&](const Seat& seat) { return seat.*counter >= count; };
      return self->is_aborted() || (!hangs && std::ranges::all_of(self->seats(), has_come));
    };
  };
  const bool is_corrupt = failure == NcclFailure::corruption;
  return {
      {{"a collective", [=, &memory](const Actor& actor) { self->post(collective, memory, actor); },
        once_all(&Seat::finished, number - 1)},
       {"a collective",
        [=, &memory](const Actor& actor) { self->finish(collective, is_corrupt, memory, actor); },
        once_all(&Seat::posted, number)}}};
}

bool Member::is_aborted() const { return own().stage == Seat::Stage::aborted; }

/// It holds its stream up until the peer has received.
std::array<Task, 2> Member::tasks_for_send(const Collective& send, AddressSpace& memory) {
  const std::shared_ptr<Member> self = shared_from_this();
  std::atomic<bool>* is_waiting =
      &own().has_parcel_for.at(static_cast<std::size_t>(send.signature.root));
  const auto is_input_free = [self, earlier = issued_] {
    return self->is_aborted() || std::ranges::all_of(self->seats(), [&](const Seat& seat) {
             return seat.finished >= earlier;
           });
  };
  const auto offer = [=, &memory](const Actor& actor) {
    if (self->is_aborted()) return;
    self->stage_input(send, memory, actor);
    *is_waiting = true;
  };
  return {{{"a send", offer, is_input_free},
           {"a send", [](const Actor& /*actor*/) {},
            [=] { return self->is_aborted() || !*is_waiting; }}}};
}

std::array<Task, 2> Member::tasks_for_receive(const Collective& receive, AddressSpace& memory) {
  const std::shared_ptr<Member> self = shared_from_this();
  Seat* sender = &seats()[static_cast<std::size_t>(receive.signature.root)];
  std::atomic<bool>* is_waiting = &sender->has_parcel_for.at(static_cast<std::size_t>(rank_));
  const auto take = [=, &memory](const Actor& actor) {
    if (self->is_aborted()) return;
    if (sender->signature.count != receive.signature.count ||
        sender->signature.type != receive.signature.type)
      fault("a send and its receive differ in count or type");
    const std::size_t bytes = receive.output_bytes();
    std::memcpy(memory.reach(receive.receive, bytes, Access::write, actor), sender->input.data(),
                bytes);
  };
  return {{{"a receive", take, [=] { return self->is_aborted() || *is_waiting; }},
           {"a receive", [self, is_waiting](const Actor& /*actor*/) { *is_waiting = false; }}}};
}

void Member::stage_input(const Collective& collective, AddressSpace& memory, const Actor& actor) {
  const std::size_t bytes = collective.input_bytes();
  if (bytes > own().input.size())
    fault("a collective of ", bytes, " bytes is too large for the model");
  if (bytes > 0)
    std::memcpy(own().input.data(), memory.reach(collective.send, bytes, Access::read, actor),
                bytes);
  own().signature = collective.signature;
}

void Member::post(const Collective& collective, AddressSpace& memory, const Actor& actor) {
  if (is_aborted()) return;
  stage_input(collective, memory, actor);
  ++own().posted;
}

void Member::finish(const Collective& collective, bool is_corrupt, AddressSpace& memory,
                    const Actor& actor) {
  const std::size_t bytes = collective.output_bytes();
  std::byte* output =
      bytes > 0 ? memory.reach(collective.receive, bytes, Access::write, actor) : nullptr;
  const bool was_aborted = is_aborted();
  if (was_aborted || is_corrupt) {
    std::fill_n(output, bytes, std::byte{0x3c});
    if (was_aborted) return;
    error_ = ncclInternalError;
  } else {
    std::vector<const std::byte*> inputs;
    for (const Seat& seat : seats()) {
      if (seat.signature != collective.signature)
        fault("the ranks' collectives differ in kind, count, type or root");
      inputs.push_back(seat.input.data());
    }
    // The order of a sum changes from call to call, as NCCL's may, but is the same on all ranks.
    if (bytes > 0) collective.combine(inputs, own().finished % inputs.size(), output);
  }
  ++own().finished;
}

ncclResult_t Member::error() const {
  const auto has_deserted = [&](const Seat& seat) {
    return seat.stage == Seat::Stage::aborted && seat.posted < issued_;
  };
  return error_ == ncclSuccess && std::ranges::any_of(seats(), has_deserted) ? ncclRemoteError
                                                                             : error_;
}

bool Member::finalize() {
  own().stage = Seat::Stage::leaving;
  return own().finished == issued_;
}

bool Member::are_all_leaving() const {
  return std::ranges::all_of(seats(),
                             [](const Seat& seat) { return seat.stage >= Seat::Stage::leaving; });
}

void Member::abort() { own().stage = Seat::Stage::aborted; }

}  // namespace cuda_model
