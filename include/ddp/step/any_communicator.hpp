#pragma once

#include <concepts>
#include <cstddef>
#include <optional>
#include <span>
#include <type_traits>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/policy/communicator/adapter.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/step/step_report.hpp"

namespace ddp::detail {

/// A trainer's communicator without its type. The calls mean what those of a `CommunicatorAdapter`
/// do.
class AnyCommunicator {
 public:
  AnyCommunicator() = default;
  AnyCommunicator(const AnyCommunicator&) = delete;
  AnyCommunicator& operator=(const AnyCommunicator&) = delete;
  virtual ~AnyCommunicator() = default;

  [[nodiscard]] virtual bool may_overlap() const = 0;
  /// Returns whether `reduce` treats a bucket as a whole, so that it cannot take one in chunks.
  [[nodiscard]] virtual bool needs_whole_buckets() const = 0;
  /// Must be called before any of the functions below.
  virtual void attach(const Backend& backend) = 0;
  virtual Memory allocate(std::size_t bytes) = 0;
  /// `on_progress` may be null.
  virtual void reduce(const GradientBucket<std::byte>& bucket, DataType type,
                      const SumProgress* on_progress) = 0;
  /// Sums the numbers in which the norm is kept: `double`s, or `Fixed` under `Reproducible`.
  virtual void sum_norm(std::span<std::byte> data) = 0;
  /// A reduce-scatter of numbers of the update's type, each of which is zero on all ranks but one.
  virtual void merge_shards(std::span<std::byte> data) = 0;
  virtual void all_reduce(std::span<float> data) = 0;
  virtual void all_gather(std::span<std::byte> data, int ranks) = 0;
  virtual void broadcast(std::span<std::byte> data, int root) = 0;
  virtual void after_step(const StepReport& report) = 0;
  virtual void throw_if_failed() = 0;
  virtual void abort() = 0;
};

/// Whether the trainer may rely on `HostCollectives` itself. A class that derives from one of these
/// does not count, since it may change the sums.
template <class C>
inline constexpr bool is_shared_memory_communicator = OneOf<C, Host, SharedMemory>;

/// Owns a communicator, and instantiates only those of its calls that the precision and the
/// sharding need.
template <Communicator C, class Value, class Wire, bool IsSharded>
class TypedCommunicator final : public AnyCommunicator {
 public:
  static constexpr bool has_reduce_bucket =
      HasReduceBucket<C, Wire> || HasReduceBucket<C, FloatWire<Value, Wire>>;

  static constexpr bool uses_shared_memory = is_shared_memory_communicator<C>;

  /// `make` returns the communicator, which need not be movable.
  explicit TypedCommunicator(const std::invocable auto& make) : communicator_(make()) {}

  [[nodiscard]] C& get() { return communicator_; }

  [[nodiscard]] bool may_overlap() const override {
    return CommunicatorAdapter<C>::may_overlap(communicator_);
  }
  [[nodiscard]] bool needs_whole_buckets() const override { return has_reduce_bucket; }
  void attach(const Backend& backend) override { adapter_.emplace(communicator_, backend); }
  Memory allocate(std::size_t bytes) override { return adapter().allocate(bytes); }

  void reduce(const GradientBucket<std::byte>& bucket, DataType type,
              const SumProgress* on_progress) override {
    type == data_type_of<Wire>() ? reduce_as<Wire>(bucket, on_progress)
                                 : reduce_as<FloatWire<Value, Wire>>(bucket, on_progress);
  }

  void sum_norm(std::span<std::byte> data) override {
    constexpr bool is_fixed = std::same_as<Wire, Fixed>;
    if constexpr (IsSharded || is_fixed || uses_shared_memory)
      adapter().all_reduce(view_as<std::conditional_t<is_fixed, Fixed, double>>(data));
  }

  /// Under `Reproducible` it adds the bits as integers, which keeps even the sign of a zero.
  void merge_shards(std::span<std::byte> data) override {
    using T = std::conditional_t<std::same_as<Wire, Fixed>, Fixed, Wide<Value>>;
    if constexpr (IsSharded && HasReduceScatter<C, T>) {
      adapter().reduce_scatter(view_as<T>(data));
    } else if constexpr (IsSharded) {
      adapter().all_reduce(view_as<T>(data));
    }
  }

  void all_reduce(std::span<float> data) override { adapter().all_reduce(data); }
  void all_gather(std::span<std::byte> data, int ranks) override {
    if constexpr (IsSharded) adapter().all_gather(data, ranks);
  }
  void broadcast(std::span<std::byte> data, int root) override { adapter().broadcast(data, root); }
  void after_step(const StepReport& report) override { adapter().after_step(report); }
  void throw_if_failed() override { adapter().throw_if_failed(); }
  void abort() override { adapter().abort(); }

 private:
  CommunicatorAdapter<C>& adapter() {
    return *adapter_;  // NOLINT(bugprone-unchecked-optional-access)
  }

  template <class T>
  void reduce_as(const GradientBucket<std::byte>& bucket, const SumProgress* on_progress) {
    const std::span<T> data = view_as<T>(bucket.gradients);
    if constexpr (uses_shared_memory) {
      reduce_with_progress(communicator_, data, /*gathers=*/!IsSharded, on_progress);
    } else {
      adapter().template reduce<IsSharded>(GradientBucket<T>{
          bucket.index, data, {}, bucket.layout, bucket.loss_scale, bucket.names});
    }
  }

  C communicator_;
  std::optional<CommunicatorAdapter<C>> adapter_;
};

}  // namespace ddp::detail
