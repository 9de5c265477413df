#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "ddp/detail/data_type.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/device/context.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/policy/communicator/adapter.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/testing/checks.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Checks a communicator's exact collectives, calling them as a trainer does.
template <Communicator C>
class CommunicatorChecks {
 public:
  CommunicatorChecks(const PolicyChecker& checker, C& communicator)
      : checker_{&checker},
        backend_{DeviceTraits<typename C::Device>::template make_backend<float, float>(
            {&supervisor_of(checker.world()), nullptr,
             CommunicatorAdapter<C>::may_overlap(communicator)})},
        adapter_{communicator, *backend_} {}

  /// Collective. A trainer's buckets divide evenly among the ranks, and its other arrays need not.
  void run() {
    for (const std::size_t size : {0U, 1U, 3U, 1000U, 70'001U}) {
      check_sums<float>(size);
      check_sums<double>(size);
      if constexpr (HasAllReduce<C, std::int64_t>) check_sums<std::int64_t>(size);
      for (int root = 0; root < ranks(); ++root) check_broadcast(size, root);
      check_shards(size * static_cast<std::size_t>(ranks()));
    }
  }

 private:
  [[nodiscard]] int rank() const { return checker_->world().rank(); }
  [[nodiscard]] int ranks() const { return checker_->world().size(); }

  /// Returns the sum of the test data of ranks `first` to `last` - 1. It is whole, so sums are
  /// exact.
  template <class T>
  static std::vector<T> numbers(std::size_t size, int first, int last) {
    std::vector<T> sums(size);
    for (auto rank = static_cast<std::size_t>(first); rank < static_cast<std::size_t>(last);
         ++rank) {
      for (std::size_t i = 0; i < size; ++i) sums[i] += static_cast<T>((i + 7 * rank) % 101 + 1);
    }
    return sums;
  }

  /// Runs `call` on this rank's test data, and returns the result.
  template <class T>
  std::vector<T> after(std::size_t size, const auto& call) {
    const Memory memory = adapter_.allocate(size * sizeof(T));
    const std::span<T> data = memory.as<T>();
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(data.data()) % Memory::alignment == 0;
    checker_->require(is_aligned && download(data, backend_->space()) == std::vector<T>(size),
                      "allocate must give as many bytes as asked for, zeroed and aligned to ",
                      Memory::alignment);
    upload(numbers<T>(size, rank(), rank() + 1), data, backend_->space());
    const auto task = [&] { call(data); };
    backend_->communicate(task);
    backend_->await_communication();
    backend_->synchronize();
    adapter_.throw_if_failed();
    return download(data, backend_->space());
  }

  template <class T>
  void require_equal(std::span<const T> found, std::span<const T> expected, std::string_view call) {
    checker_->require(std::equal(found.begin(), found.end(), expected.begin(), expected.end()),
                      call, " is wrong for ", expected.size(), " x ", data_type_of<T>());
  }

  template <class T>
  void check_sums(std::size_t size) {
    require_equal<T>(after<T>(size, [&](std::span<T> data) { adapter_.all_reduce(data); }),
                     numbers<T>(size, 0, ranks()), "all_reduce");
  }

  void check_broadcast(std::size_t size, int root) {
    const auto call = [&](auto data) { adapter_.broadcast(std::as_writable_bytes(data), root); };
    require_equal<std::uint8_t>(after<std::uint8_t>(size, call),
                                numbers<std::uint8_t>(size, root, root + 1), "broadcast");
  }

  void check_shards(std::size_t size) {
    const std::vector<float> gathered = after<float>(
        size, [&](auto data) { adapter_.all_gather(std::as_writable_bytes(data), ranks()); });
    for (int owner = 0; owner < ranks(); ++owner) {
      const std::vector<float> sent = numbers<float>(size, owner, owner + 1);
      require_equal(shard_of(gathered, owner, ranks()), shard_of(sent, owner, ranks()),
                    "all_gather");
    }
    if constexpr (HasReduceScatter<C, float>) {
      const std::vector<float> scattered =
          after<float>(size, [&](auto data) { adapter_.reduce_scatter(data); });
      const std::vector<float> sums = numbers<float>(size, 0, ranks());
      require_equal(shard_of(scattered, rank(), ranks()), shard_of(sums, rank(), ranks()),
                    "reduce_scatter");
    }
  }

  const PolicyChecker* checker_;
  std::unique_ptr<Backend> backend_;
  CommunicatorAdapter<C> adapter_;
};

}  // namespace ddp::detail
