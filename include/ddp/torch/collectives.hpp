/// Lets the world's calls and the communicators take libtorch's tensors.
#pragma once

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/device/context.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/stream.hpp"
#include "ddp/torch/tensors.hpp"
#include "ddp/world/payload.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// No result is part of autograd's graph. Elements travel row by row, whatever a tensor's strides.
template <>
struct TensorAdapter<at::Tensor> {
  static constexpr bool exists = true;

  // The world's calls go through the host.

  static at::Tensor sum(World& world, const at::Tensor& x) {
    if (x.defined() && x.scalar_type() == at::kBool)
      throw_error("sum cannot add a tensor of bool; convert it to integers");
    return reduce(x, [&](auto numbers) { return world.sum(numbers); });
  }

  static at::Tensor max(World& world, const at::Tensor& x) {
    if (x.defined() && x.is_complex()) throw_error("max cannot compare complex numbers");
    return reduce(x, [&](auto numbers) { return world.max(numbers); });
  }

  static at::Tensor broadcast(World& world, const at::Tensor& x, Count root) {
    const Message own = world.rank() == root ? encode(x) : Message{};
    return decode(world.broadcast(own, root), x.defined() ? x.device() : at::kCPU);
  }

  static std::vector<at::Tensor> all_gather(World& world, const at::Tensor& x) {
    std::vector<at::Tensor> all;
    for (const Message& message : world.all_gather(encode(x)))
      all.push_back(decode(message, x.device()));
    return all;
  }

  // These call `use` with the elements as a span and with libtorch's stream, for a communicator.
  // A `Device` of `void` accepts a tensor on any.

  template <class Device>
  static void read(const at::Tensor& tensor, const auto& use) {
    with_span(dense_on<Device>(tensor), use);
  }

  template <class Device>
  static void write(const at::Tensor& tensor, const auto& use) {
    const at::Tensor dense = dense_on<Device>(tensor);
    with_span(dense, use);
    if (dense.data_ptr() != tensor.data_ptr()) {
      tensor.detach().copy_(dense);
    } else if (!tensor.is_inference()) {
      tensor.unsafeGetTensorImpl()->bump_version();
    }
  }

  template <class Device>
  static void add(const at::Tensor& tensor, const auto& use) {
    write<Device>(tensor, [&]<class T>(std::span<T> data, Stream stream) {
      if constexpr (Summable<T>) {
        use(data, stream);
      } else {
        throw_error("a communicator cannot sum a tensor of ", c10::toString(tensor.scalar_type()));
      }
    });
  }

  static at::Tensor shard(const at::Tensor& tensor, int rank, int ranks) {
    const at::Tensor flat = as_real(tensor).detach().reshape({-1});
    const auto full = divide_up<std::int64_t>(flat.numel(), ranks);
    return flat.slice(0, full * rank, full * (rank + 1));
  }

 private:
  /// It holds a tensor's type, the number of its dimensions, its extents, and then its elements.
  using Message = std::vector<std::int64_t>;

  static at::Tensor dense(const at::Tensor& tensor) {
    if (!tensor.defined()) throw_error("a collective was given an undefined tensor");
    require_plain("the tensor of a collective", tensor);
    return tensor.detach().resolve_conj().resolve_neg().contiguous();
  }

  template <class Device>
  static at::Tensor dense_on(const at::Tensor& tensor) {
    at::Tensor elements = dense(tensor);
    if constexpr (!std::is_void_v<Device>)
      require_device(elements, DeviceTraits<Device>::has_streams);
    return elements;
  }

  static void require_device(const at::Tensor& elements, bool is_gpu) {
    if (elements.is_cuda() != is_gpu)
      throw_error(
          "a tensor on a GPU needs ddp::Nccl, and one on the CPU needs a communicator such as "
          "ddp::Host");
  }

  static void with_span(const at::Tensor& elements, const auto& use) {
    with_any_storage("the tensor of a collective", as_real(elements), [&](const auto& storage) {
      use(storage.elements(), Stream{current_stream(elements)});
    });
  }

  /// Reduces in the widest type of the tensor's kind, so a sum is rounded only once.
  static at::Tensor reduce(const at::Tensor& x, const auto& call) {
    const at::Tensor result = dense(x).clone();
    const at::Tensor real = as_real(result);
    const at::Tensor wide = real.to(at::kCPU, real.is_floating_point() ? at::kDouble : at::kLong);
    const auto reduce_as = [&]<class T>(T* start) {
      const std::vector<T> total =
          call(std::span<const T>{start, static_cast<std::size_t>(wide.numel())});
      std::copy(total.begin(), total.end(), start);
    };
    wide.is_floating_point() ? reduce_as(wide.data_ptr<double>())
                             : reduce_as(wide.data_ptr<std::int64_t>());
    real.copy_(wide);
    return result;
  }

  static Message encode(const at::Tensor& x) {
    const at::Tensor elements = dense(x).cpu();
    Message message{static_cast<std::int64_t>(x.scalar_type()), x.dim()};
    message.insert(message.end(), x.sizes().begin(), x.sizes().end());
    const std::size_t start = message.size();
    message.resize(start + divide_up(elements.nbytes(), sizeof(std::int64_t)));
    copy_bytes({static_cast<const std::byte*>(elements.const_data_ptr()), elements.nbytes()},
               message.data() + start);
    return message;
  }

  static at::Tensor decode(std::span<const std::int64_t> message, at::Device device) {
    const auto dimensions = static_cast<std::size_t>(message[1]);
    const at::Tensor tensor = at::empty({message.data() + 2, dimensions},
                                        at::dtype(static_cast<at::ScalarType>(message[0])));
    copy_bytes(std::as_bytes(message.subspan(2 + dimensions)).first(tensor.nbytes()),
               tensor.data_ptr());
    return tensor.to(device);
  }
};

}  // namespace ddp::detail
