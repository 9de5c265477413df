#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/policy/observer/step_event.hpp"
#include "ddp/step/any_communicator.hpp"
#include "ddp/step/timeline.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// A part of a bucket that passes through a `Staging` buffer, with the copies around its call.
struct StagedChunk {
  Segments before{};
  std::span<std::byte> data;
  Segments after{};
};

/// Follows the reductions of buckets, on the communication stream.
class ReductionListener {
 public:
  /// Returns whether it wants to hear of the bucket's progress.
  virtual bool begin_bucket(std::size_t bucket) = 0;
  /// See `SumProgress`.
  virtual void note_progress(std::size_t bytes) = 0;
  virtual void end_bucket() = 0;

 protected:
  ReductionListener() = default;
  ReductionListener(const ReductionListener&) = default;
  ReductionListener& operator=(const ReductionListener&) = default;
  ~ReductionListener() = default;
};

/// One call of the communicator, which works in place.
struct Collective {
  enum class Kind : std::uint8_t {
    /// Sums a bucket of gradients: all of it, or under sharding at least this rank's shard.
    reduce,
    /// See `AnyCommunicator::sum_norm`.
    sum_norm,
    all_gather,
    broadcast,
    /// See `AnyCommunicator::merge_shards`.
    to_owners,
    /// An all-gather of something other than a bucket.
    from_owners,
  };

  Kind kind = Kind::broadcast;
  std::span<std::byte> data;
  DataType type{};
  std::size_t bucket = 0;
  std::span<const std::string_view> names{};
  /// If a reduction or a gather has these, they take the place of `data`, with one call each.
  std::span<const StagedChunk> chunks{};
  /// If set, it runs on the rank's tensor group of this many ranks, and not along the data axis.
  int tensor_ranks = 0;
  int root = 0;
  ReductionListener* listener = nullptr;
  /// If set, it runs on the communication thread after a call that has succeeded.
  std::optional<FunctionRef<void()>> on_done{};
};

/// Runs a trainer's collectives in order on the communication stream, beside the closure. Every
/// rank must start the same ones in the same order. It owns the communicators and the backend.
class CollectiveQueue {
 public:
  /// Identifies a collective until the next `await_all`.
  using Work = std::size_t;

  /// `tensor_communicator` is null unless the trainer has a tensor group.
  CollectiveQueue(Supervisor& supervisor, std::unique_ptr<AnyCommunicator> communicator,
                  std::unique_ptr<AnyCommunicator> tensor_communicator,
                  std::unique_ptr<Backend> backend)
      : supervisor_{&supervisor},
        communicator_{std::move(communicator)},
        tensor_communicator_{std::move(tensor_communicator)},
        may_overlap_{communicator_->may_overlap()},
        backend_{std::move(backend)} {
    communicator_->attach(*backend_);
    if (tensor_communicator_) tensor_communicator_->attach(*backend_);
  }

  [[nodiscard]] AnyCommunicator& communicator() const { return *communicator_; }
  [[nodiscard]] AnyCommunicator& tensor_communicator() const { return *tensor_communicator_; }
  [[nodiscard]] Backend& backend() const { return *backend_; }
  [[nodiscard]] Timeline& timeline() { return timeline_; }

  /// Returns at once. The collective runs after all compute so far.
  Work start(const Collective& collective) {
    if (started_ == tasks_.size()) tasks_.push_back({this});
    Task& task = tasks_[started_];
    task.collective = collective;
    backend_->communicate(task);
    // Without overlap a task runs only when it is awaited, and not every rank awaits every gather.
    if (!may_overlap_ && collective.kind == Collective::Kind::all_gather) await(started_);
    return started_++;
  }

  /// Orders later compute after one collective.
  void await(Work work) { backend_->await_task(work); }

  /// Orders later compute after all collectives, and throws if one has failed.
  void await_all() {
    started_ = 0;
    backend_->await_communication();
  }

  /// Starts one collective, and awaits all.
  void run(const Collective& collective) {
    start(collective);
    await_all();
  }

  /// Waits until each collective has ended or failed, and never throws.
  void drain() {
    started_ = 0;
    backend_->abandon_communication();
  }

  /// Stops the collectives of a step that has failed, so that their memory can be freed.
  void abandon() {
    communicator_->abort();
    if (tensor_communicator_) tensor_communicator_->abort();
    drain();
  }

  /// Blocks until the device is idle, and returns its last decision.
  Decision synchronize() {
    const Decision decision = backend_->synchronize();
    if (std::exchange(is_committed_, false)) return decision;
    communicator_->throw_if_failed();
    if (tensor_communicator_) tensor_communicator_->throw_if_failed();
    return decision;
  }

  /// Marks the commit point of an elastic job's step. It synchronizes, and the work from here to
  /// the next `synchronize` is then done even if a peer is lost.
  void commit() {
    synchronize();
    backend_->ignore_failures();
    is_committed_ = true;
  }

  /// Blocks as `synchronize` does, but a commit point stays in force.
  Decision await_decision() {
    const bool was_committed = is_committed_;
    const Decision decision = synchronize();
    if (was_committed) backend_->ignore_failures();
    is_committed_ = was_committed;
    return decision;
  }

  /// These two set the fields of later `GradientBucket`s.
  void set_loss_scale(float loss_scale) { loss_scale_ = loss_scale; }
  void next_layout() { ++layout_; }

  /// Collective, between steps. Sums `data` and blocks until that is done, to time the link.
  void all_reduce_now(std::span<float> data) {
    const auto task = [&] { guarded([&] { communicator_->all_reduce(data); }); };
    backend_->communicate(task);
    await_all();
    synchronize();
  }

 private:
  struct Task {
    CollectiveQueue* queue = nullptr;
    Collective collective{};

    void operator()() const {
      queue->guarded([&] { queue->execute(collective); });
      if (collective.on_done) (*collective.on_done)();
    }
  };

  /// A failure on the communication stream must reach the peers without waiting for the closure.
  void guarded(FunctionRef<void()> work) {
    const UnloggedCalls part_of_the_trainers_call;
    supervisor_->guard(work);
  }

  void run_bucket(const Collective& collective, StepEvent::Kind kind,
                  FunctionRef<void(std::span<std::byte>)> call) {
    std::int64_t bytes = collective.chunks.empty() ? std::ssize(collective.data) : 0;
    for (const StagedChunk& chunk : collective.chunks) bytes += std::ssize(chunk.data);
    timeline_.record({.kind = kind, .bucket = collective.bucket, .bytes = bytes},
                     StreamKind::communication, [&] {
                       if (collective.chunks.empty()) call(collective.data);
                       for (const StagedChunk& chunk : collective.chunks) {
                         backend_->stage(chunk.before, collective.type);
                         call(chunk.data);
                         backend_->stage(chunk.after, collective.type);
                       }
                     });
  }

  void reduce(const Collective& collective, AnyCommunicator& communicator) {
    ReductionListener* const listener = collective.listener;
    const auto note_progress = [&](std::size_t bytes) { listener->note_progress(bytes); };
    const SumProgress on_progress{note_progress};
    const bool reports = listener != nullptr && listener->begin_bucket(collective.bucket) &&
                         collective.chunks.empty();
    run_bucket(collective, StepEvent::Kind::reduce, [&](std::span<std::byte> part) {
      communicator.reduce({collective.bucket, part, {}, layout_, loss_scale_, collective.names},
                          collective.type, reports ? &on_progress : nullptr);
    });
    if (listener != nullptr) listener->end_bucket();
  }

  void execute(const Collective& collective) {
    const std::span<std::byte> data = collective.data;
    const bool is_on_tensor_group = collective.tensor_ranks > 0;
    AnyCommunicator& communicator = is_on_tensor_group ? *tensor_communicator_ : *communicator_;
    const int ranks = is_on_tensor_group ? collective.tensor_ranks : supervisor_->size();
    switch (collective.kind) {
      case Collective::Kind::reduce:
        return reduce(collective, communicator);
      case Collective::Kind::all_gather:
        return run_bucket(collective, StepEvent::Kind::gather,
                          [&](std::span<std::byte> part) { communicator.all_gather(part, ranks); });
      case Collective::Kind::sum_norm:
        return communicator.sum_norm(data);
      case Collective::Kind::broadcast:
        return communicator.broadcast(data, collective.root);
      case Collective::Kind::to_owners:
        return communicator.merge_shards(data);
      case Collective::Kind::from_owners:
        return communicator.all_gather(data, ranks);
    }
  }

  Supervisor* supervisor_;
  std::unique_ptr<AnyCommunicator> communicator_;
  std::unique_ptr<AnyCommunicator> tensor_communicator_;
  bool may_overlap_;
  std::deque<Task> tasks_;  // Later steps reuse them, and so allocate nothing.
  std::size_t started_ = 0;
  bool is_committed_ = false;
  int layout_ = 0;
  float loss_scale_ = 1;
  std::unique_ptr<Backend> backend_;
  Timeline timeline_{*backend_};
};

}  // namespace ddp::detail
