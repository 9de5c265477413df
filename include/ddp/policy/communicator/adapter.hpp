#pragma once

#include <cstddef>
#include <span>

#include "ddp/detail/meta.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/policy/stream.hpp"
#include "ddp/step/step_report.hpp"

namespace ddp::detail {

template <class P, class T>
concept HasReduceScatter =
    (IsStreamed<P> &&
     requires(P& policy, std::span<T> data) { policy.reduce_scatter(data, Stream{}); }) ||
    (!IsStreamed<P> && requires(P& policy, std::span<T> data) { policy.reduce_scatter(data); });

template <class P, class T>
concept HasReduceBucket =
    requires(P& policy, GradientBucket<T> bucket) { policy.reduce_bucket(bucket); };

template <class P>
concept HasAllGather =
    (IsStreamed<P> &&
     requires(P& policy, std::span<std::byte> data) { policy.all_gather(data, Stream{}); }) ||
    (!IsStreamed<P> && requires(P& policy, std::span<std::byte> data) { policy.all_gather(data); });

/// Calls a communicator as the trainer must: on its device's communication stream, and with a
/// fall-back for each optional member that it lacks.
template <Communicator C>
class CommunicatorAdapter {
 public:
  CommunicatorAdapter(C& communicator, const Backend& backend)
      : communicator_{&communicator},
        space_{backend.space()},
        stream_{backend.stream(StreamKind::communication)} {}

  static bool may_overlap(const C& communicator) {
    if constexpr (requires { communicator.may_overlap(); }) {
      return communicator.may_overlap();
    } else {
      return true;
    }
  }

  Memory allocate(std::size_t bytes) {
    if constexpr (requires { communicator_->allocate(bytes); }) {
      return communicator_->allocate(bytes);
    } else {
      return space_.allocate(bytes);
    }
  }

  template <class T>
  void all_reduce(std::span<T> data) {
    if constexpr (HasAllReduce<C, T>) {
      on_stream([&](auto... stream) { communicator_->all_reduce(data, stream...); });
    } else {
      static_assert(
          never<C>,
          "ddp: this communicator's all_reduce does not take the type of the gradients, or "
          "of the norm. Make it `template <class T> void all_reduce(std::span<T>)`.");
    }
  }

  template <class T>
    requires HasReduceScatter<C, T>
  void reduce_scatter(std::span<T> data) {
    on_stream([&](auto... stream) { communicator_->reduce_scatter(data, stream...); });
  }

  /// Sums a bucket. With `OwnShardOnly`, only this rank's shard of it holds the sum afterwards.
  template <bool OwnShardOnly, class T>
  void reduce(GradientBucket<T> bucket) {
    bucket.stream = stream_;
    if constexpr (HasReduceBucket<C, T>) {
      communicator_->reduce_bucket(bucket);
    } else if constexpr (requires { &C::reduce_bucket; }) {
      static_assert(never<C>,
                    "ddp: this communicator's reduce_bucket must take a `const "
                    "ddp::GradientBucket<T>&`, where T is the type of the gradients.");
    } else if constexpr (OwnShardOnly && HasReduceScatter<C, T>) {
      reduce_scatter(bucket.gradients);
    } else {
      all_reduce(bucket.gradients);
    }
  }

  void all_gather(std::span<std::byte> data, int ranks) {
    if constexpr (HasAllGather<C>) {
      on_stream([&](auto... stream) { communicator_->all_gather(data, stream...); });
    } else {
      for (int rank = 0; rank < ranks; ++rank) broadcast(shard_of(data, rank, ranks), rank);
    }
  }

  void broadcast(std::span<std::byte> data, int root) {
    on_stream([&](auto... stream) { communicator_->broadcast(data, root, stream...); });
  }

  void after_step(const StepReport& report) {
    if constexpr (requires { communicator_->after_step(report); }) {
      communicator_->after_step(report);
    } else {
      static_assert(
          !requires { &C::after_step; },
          "ddp: a communicator's after_step must take a `const ddp::StepReport&`.");
    }
  }

  void throw_if_failed() {
    if constexpr (requires { communicator_->throw_if_failed(); }) communicator_->throw_if_failed();
  }

  void abort() {
    if constexpr (requires { communicator_->abort(); }) communicator_->abort();
  }

 private:
  void on_stream(const auto& call) const {
    if constexpr (IsStreamed<C>) {
      call(stream_);
    } else {
      call();
    }
  }

  C* communicator_;
  MemorySpace space_;
  Stream stream_;
};

}  // namespace ddp::detail
