// libnccl's calls. A non-blocking one reaches its stream only after its state was asked for twice.
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <nccl.h>

#include "tests/cuda/model/control.hpp"
#include "tests/cuda/model/fault.hpp"
#include "tests/cuda/model/machine.hpp"
#include "tests/cuda/model/nccl/collective.hpp"
#include "tests/cuda/model/nccl/member.hpp"

struct ncclComm {  // NOLINT(readability-identifier-naming): NCCL's name.
  enum class Stage : std::uint8_t { connecting, open, finalizing, finalized };

  struct Request {
    cuda_model::Collective collective;
    CUstream_st* stream;
    cuda_model::NcclFailure failure;
  };

  std::shared_ptr<cuda_model::Member> member;
  int gpu = 0;
  bool is_blocking = true;
  Stage stage = Stage::connecting;
  std::vector<Request> requests{};  // Not on their streams yet.
  int polls = 0;
  cuda_model::VectorClock last_collective{};
  std::string id{};
  std::uint64_t collectives = 0;
};

namespace cuda_model {
namespace {

using Stage = ncclComm::Stage;
using Kind = Signature::Kind;

/// One collective of all its ranks: its communicator's id, and its number there.
using Node = std::pair<std::string, std::uint64_t>;

/// The collective that a GPU was given last, by any communicator.
struct Latest {
  Node node;
  ncclComm_t communicator = nullptr;
  VectorClock done{};
};

struct Library {
  std::map<int, Latest> latest;  // By GPU.
  std::multimap<Node, Node> successors;
  std::map<ncclComm_t, std::unique_ptr<ncclComm>> live;
  std::map<int, NcclFailure> failures;  // By rank.
  int aborted = 0;
  int destroying = 0;
};

/// Use it under the machine's lock.
Library& library() {
  static Library& state = *new Library;  // NOLINT(*-non-const-global-variables)
  return state;
}

struct Group {
  int depth = 0;
  ncclComm_t communicator = nullptr;
};

Group& group() {
  thread_local Group own;
  return own;
}

ncclComm& checked(ncclComm_t handle) {
  if (!library().live.contains(handle))
    fault("a communicator was used after its abort or destruction");
  return *handle;
}

bool leads_to(const Node& start, const Node& goal) {
  std::set<Node> seen{start};
  for (std::vector<Node> open{start}; !open.empty();) {
    const auto [first, last] = library().successors.equal_range(open.back());
    open.pop_back();
    for (auto edge = first; edge != last; ++edge) {
      if (seen.insert(edge->second).second) open.push_back(edge->second);
    }
  }
  return seen.contains(goal);
}

/// NCCL can deadlock unless all collectives fit one order, which each GPU follows. The orders of
/// different ranks are compared only if they are threads of one process.
void require_one_order(ncclComm& communicator, const VectorClock& start) {
  const Node node{communicator.id, ++communicator.collectives};
  const Latest before = std::exchange(library().latest[communicator.gpu], {node, &communicator});
  if (before.communicator == nullptr) return;
  if (!start.covers(before.done)) fault("nothing orders the collectives of two communicators");
  if (leads_to(node, before.node)) fault("the ranks start their collectives in different orders");
  library().successors.emplace(before.node, node);
}

void put_on_streams(ncclComm& communicator, const Machine::Lock& machine) {
  for (const auto& [collective, stream, failure] : std::exchange(communicator.requests, {})) {
    if (!machine->streams.mark(*stream).covers(communicator.last_collective)) {
      fault("nothing orders two collectives of one communicator");
    }
    const Kind kind = collective.signature.kind;
    // A collective of one rank waits for no peer, and so cannot deadlock.
    const bool needs_order =
        communicator.member->ranks() > 1 && kind != Kind::send && kind != Kind::receive;
    if (needs_order) require_one_order(communicator, machine->streams.mark(*stream));
    for (Task& task : communicator.member->tasks_for(collective, failure, machine->memory)) {
      machine->streams.enqueue(*stream, std::move(task));
    }
    communicator.last_collective = stream->clock;
    if (needs_order) library().latest[communicator.gpu].done = stream->clock;
  }
}

/// Moves the call that is in progress on, and returns the state.
ncclResult_t poll(ncclComm& communicator, const Machine::Lock& machine) {
  if (communicator.stage == Stage::connecting) {
    const ncclResult_t result = communicator.member->connection();
    if (result != ncclSuccess) return result;
    communicator.stage = Stage::open;
  }
  if (communicator.stage == Stage::finalizing) {
    if (!communicator.member->finalize()) return ncclInProgress;
    communicator.stage = Stage::finalized;
  }
  if (!communicator.requests.empty()) {
    if (++communicator.polls % 2 != 0) return ncclInProgress;
    put_on_streams(communicator, machine);
  }
  return communicator.member->error();
}

/// What a call returns once it has started.
ncclResult_t conclude(ncclComm& communicator, Machine::Lock& machine) {
  ncclResult_t result = ncclInProgress;
  if (!communicator.is_blocking) return result;
  machine.wait_until([&] { return (result = poll(communicator, machine)) != ncclInProgress; });
  return result;
}

ncclResult_t request(const Signature& signature, ncclRedOp_t operation, const void* send,
                     void* receive, ncclComm_t handle, cudaStream_t stream) {
  Machine::Lock machine;
  ncclComm& communicator = checked(handle);
  if (operation != ncclSum) fault("only ncclSum is modelled");
  if (communicator.stage != Stage::open ||
      (!communicator.requests.empty() && group().communicator != handle)) {
    fault("a communicator was used while a call was in progress, or after it was finalized");
  }
  CUstream_st& queue = machine->stream(stream);
  if (queue.kind.gpu != communicator.gpu) fault("a collective was given a stream of another GPU");
  const Member& member = *communicator.member;
  const Collective collective{signature, send, receive, member.rank(), member.ranks()};
  collective.check_overlap();
  if (signature.count == 0) return ncclSuccess;

  const NcclFailure failure = std::exchange(library().failures[member.rank()], NcclFailure::none);
  if (failure == NcclFailure::refusal) return ncclUnhandledCudaError;
  communicator.requests.push_back({collective, &queue, failure});
  if (group().depth == 0) return conclude(communicator, machine);
  group().communicator = handle;
  return ncclSuccess;
}

void release(ncclComm_t handle, const Machine::Lock& machine) {
  library().live.erase(handle);
  std::erase_if(library().latest,
                [&](const auto& gpu) { return gpu.second.communicator == handle; });
  if (library().live.empty()) library().successors.clear();
  --machine->communicators;
}

}  // namespace

void inject(NcclFailure failure, int rank) {
  const Machine::Lock machine;
  library().failures[rank] = failure;
}

int aborted_communicators() {
  const Machine::Lock machine;
  return library().aborted;
}

}  // namespace cuda_model

using namespace cuda_model;

// NOLINTBEGIN(*-declaration-parameter-name)

ncclResult_t ncclGetVersion(int* version) {
  *version =
      std::stoi(setting("CUDA_MODEL_NCCL_VERSION", std::to_string(NCCL_VERSION_CODE).c_str()));
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array names{"no error",     "CUDA error",    "system error", "internal error",
                             "bad argument", "invalid usage", "remote error", "in progress"};
  return names.at(result);
}

const char* ncclGetLastError(ncclComm_t /*ignored*/) {
  thread_local std::string details;
  details = setting("CUDA_MODEL_NCCL_DETAILS", "the model's details");
  return details.c_str();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Machine::Lock machine;
  *id = Member::make_id();
  static std::uint64_t made = 0;  // The path in an id may come again, so its end is a count.
  std::memcpy(&id->internal[sizeof id->internal - sizeof made], &++made, sizeof made);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  Machine::Lock machine;
  if (config->size != sizeof *config)
    fault("a configuration did not start as NCCL_CONFIG_INITIALIZER");
  const NcclFailure failure = std::exchange(library().failures[rank], NcclFailure::none);
  if (failure == NcclFailure::refusal) return ncclUnhandledCudaError;
  const int gpu = Machine::current_gpu();
  const std::size_t host = std::hash<std::string>{}(setting("NCCL_HOSTID", ""));
  [[maybe_unused]] static const int has_exit_handler = std::atexit([] {
    const Machine::Lock at_exit;
    if (library().destroying > 0) fault("NCCL's exit handler ran while a thread was inside NCCL");
  });
  auto communicator = std::make_unique<ncclComm>(ncclComm{
      .member = std::make_shared<Member>(id, rank, ranks,
                                         host + static_cast<std::size_t>(machine->first_gpu + gpu)),
      .gpu = gpu,
      .is_blocking = setting("NCCL_COMM_BLOCKING", config->blocking == 0 ? "0" : "1") == "1"});
  communicator->id.assign(&id.internal[0], sizeof id.internal);
  if (failure == NcclFailure::none) communicator->member->arrive();
  *handle = communicator.get();
  library().live.emplace(*handle, std::move(communicator));
  ++machine->communicators;
  return conclude(**handle, machine);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  const Machine::Lock machine;
  *state = poll(checked(handle), machine);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  Machine::Lock machine;
  ncclComm& communicator = checked(handle);
  if (communicator.stage != Stage::open || !communicator.requests.empty())
    fault("a communicator was finalized too early, or twice");
  communicator.stage = Stage::finalizing;
  return conclude(communicator, machine);
}

/// It always blocks, and may do so until the peers leave too.
ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  Machine::Lock machine;
  if (checked(handle).stage != Stage::finalized)
    fault("a communicator was destroyed before it was finalized");
  ++library().destroying;
  machine.wait_until([&] { return handle->member->are_all_leaving(); });
  --library().destroying;
  release(handle, machine);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  const Machine::Lock machine;
  checked(handle).member->abort();
  ++library().aborted;
  release(handle, machine);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group().depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group().depth > 0 || group().communicator == nullptr) return ncclSuccess;
  Machine::Lock machine;
  return conclude(checked(std::exchange(group().communicator, nullptr)), machine);
}

ncclResult_t ncclAllReduce(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t handle, cudaStream_t stream) {
  return request({Kind::all_reduce, count, type}, operation, send, receive, handle, stream);
}

ncclResult_t ncclReduce(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t operation, int root, ncclComm_t handle, cudaStream_t stream) {
  return request({Kind::reduce, count, type, root}, operation, send, receive, handle, stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t operation, ncclComm_t handle,
                               cudaStream_t stream) {
  return request({Kind::reduce_scatter, count, type}, operation, send, receive, handle, stream);
}

ncclResult_t ncclAllGather(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  return request({Kind::all_gather, count, type}, ncclSum, send, receive, handle, stream);
}

ncclResult_t ncclBroadcast(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t handle, cudaStream_t stream) {
  return request({Kind::broadcast, count, type, root}, ncclSum, send, receive, handle, stream);
}

ncclResult_t ncclSend(const void* send, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return request({Kind::send, count, type, peer}, ncclSum, send, nullptr, handle, stream);
}

ncclResult_t ncclRecv(void* receive, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return request({Kind::receive, count, type, peer}, ncclSum, nullptr, receive, handle, stream);
}

// NOLINTEND(*-declaration-parameter-name)
