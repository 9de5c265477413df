#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <type_traits>

#include "ddp/detail/data_type.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/error.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/model/storage.hpp"
#include "ddp/policy/stream.hpp"
#include "ddp/world/payload.hpp"

namespace ddp::detail {

/// An array that a stage sends or receives, without its element type.
struct StageArray {
  std::byte* data = nullptr;
  DataType type{};
  Shape shape{};
  Order order = Order::row_major;
  bool is_on_gpu = false;
  /// It is set for a framework's tensor.
  std::optional<Stream> stream{};
};

/// The side of a pipeline (step/pipeline/pass.hpp) that a `Forward` and a `Backward` call.
class StagePort {
 public:
  struct Position {
    int stage = 0;
    int stages = 1;
    std::int64_t micro_batch = 0;
  };

  [[nodiscard]] virtual const Position& position() const = 0;
  virtual void send(const StageArray& array) = 0;
  virtual void receive(const StageArray& array) = 0;
  [[nodiscard]] virtual bool puts_off_work() const = 0;
  virtual void defer(std::function<void()> work) = 0;

 protected:
  StagePort() = default;
  StagePort(const StagePort&) = default;
  StagePort& operator=(const StagePort&) = default;
  ~StagePort() = default;
};

/// The calls that `Forward` and `Backward` share. A forward pass sends to the next stage, and a
/// backward pass to the one before. Outside a pipeline there is one stage.
class StagePass {
 public:
  /// Returns the number of the stage that this pass goes through.
  [[nodiscard]] int stage() const { return position().stage; }
  /// Returns the number of this pass's micro-batch, among those of one replica in one step.
  [[nodiscard]] std::int64_t micro_batch() const { return position().micro_batch; }
  /// Returns whether the stage is the model's first.
  [[nodiscard]] bool is_first() const { return stage() == 0; }
  /// Returns whether the stage is the model's last.
  [[nodiscard]] bool is_last() const { return stage() + 1 == position().stages; }

  /// Copies numbers for the neighbouring stage, and returns without waiting for it. They may be in
  /// any storage that `visit` takes, or in a libtorch tensor.
  template <class Array>
  void send(const Array& array) {
    if constexpr (FrameworkTensor<Array>) {
      TensorAdapter<Array>::template read<void>(
          array, [&](auto data, Stream stream) { port().send(describe(data, stream)); });
    } else {
      port().send(describe(array));
    }
  }

  /// Fills `array` with the next one that the neighbouring stage sends for this micro-batch. Throws
  /// if that has another type or size.
  template <class Array>
  void receive(Array&& array) {  // NOLINT(cppcoreguidelines-missing-std-forward)
    using Plain = std::remove_cvref_t<Array>;
    if constexpr (FrameworkTensor<Plain>) {
      TensorAdapter<Plain>::template write<void>(
          array, [&](auto data, Stream stream) { port().receive(describe(data, stream)); });
    } else {
      static_assert(!Describable<Array> || LastingStorage<Array>,
                    "ddp: receive(x) cannot fill const or temporary storage.");
      port().receive(describe(array));
    }
  }

 protected:
  StagePass() = default;
  explicit StagePass(StagePort* port) : port_{port} {}

  [[nodiscard]] bool has_port() const { return port_ != nullptr; }
  [[nodiscard]] StagePort& port() const {
    if (!has_port()) throw_error("send() and receive() need trainer.step(micro_batches, forward)");
    return *port_;
  }

 private:
  [[nodiscard]] StagePort::Position position() const {
    return has_port() ? port_->position() : StagePort::Position{};
  }

  template <class Array>
  static StageArray describe(Array& array, std::optional<Stream> stream = std::nullopt) {
    if constexpr (Describable<Array>) {
      const auto storage = storage_of(array);
      using T = std::remove_const_t<StoredElement<Array>>;
      if (!storage.is_dense)
        throw_error("send() and receive() need elements that are adjacent in memory");
      // NOLINTNEXTLINE(*-const-cast): a send only reads.
      return {reinterpret_cast<std::byte*>(const_cast<T*>(storage.data)),
              data_type_of<T>(),
              storage.shape,
              storage.order,
              storage.is_on_gpu,
              stream};
    } else {
      static_assert(never<Array>,
                    "ddp: send(x) and receive(x) need contiguous numbers, as in a std::vector or a "
                    "std::span. For Eigen objects, include <ddp/eigen.hpp>.");
    }
  }

  StagePort* port_ = nullptr;
};

}  // namespace ddp::detail
