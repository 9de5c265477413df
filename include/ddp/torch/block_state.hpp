#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/core/Tensor.h>
#include <c10/util/ScopeExit.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/data/seed.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/error.hpp"
#include "ddp/torch/generators.hpp"
#include "ddp/torch/modules.hpp"

namespace ddp::detail {

/// What a block reads besides its arguments' values: the generators, autocast's settings and the
/// modules' buffers. A second call sees them as the first did, and leaves them as it finds them.
class BlockState {
 public:
  explicit BlockState(const auto& call) {
    for_each_tensor_in(call, [&](const at::Tensor& tensor, TensorRole role) {
      if (!tensor.is_cpu()) device_ = tensor.device();
      if (role == TensorRole::buffer) {
        buffers_.emplace_back(tensor, tensor.detach().clone());
      } else if (!tensor.is_inference()) {
        // A view may make its node only now, which must not count as the block's.
        static_cast<void>(tensor.grad_fn());
        versions_.emplace_back(tensor, tensor._version());
      }
    });
    generators_ = GeneratorStates{device_};
  }

  [[nodiscard]] at::Device device() const { return device_; }

  /// Call it after the first run.
  void note_first_run(const std::vector<at::Tensor>& outputs) {
    require_unchanged();
    // A large buffer is usually a mask or a table. Comparing a small one would stall a GPU for
    // nothing.
    constexpr std::size_t small_bytes = 1U << 16U;
    std::erase_if(buffers_, [&](const auto& kept) {
      const auto& [buffer, first] = kept;
      if (buffer.nbytes() <= small_bytes || !buffer.equal(first)) return false;
      versions_.emplace_back(buffer, buffer._version());
      return true;
    });
    generators_after_ = GeneratorStates{device_};
    has_drawn_ = !generators_after_.matches_on_device(generators_);
    if (has_drawn_ && device_.is_cpu()) outputs_hash_ = hash_of_elements(outputs);
  }

  /// Calls `backward` with what `forward` returns when it runs again.
  void replay(FunctionRef<std::vector<at::Tensor>()> forward,
              FunctionRef<void(const std::vector<at::Tensor>&)> backward) {
    require_unchanged();
    std::vector<at::Tensor> latest;
    latest.reserve(buffers_.size());
    for (const auto& [buffer, first] : buffers_) latest.push_back(buffer.variable_data());
    const auto put_back = c10::make_scope_exit([&] {
      for (std::size_t i = 0; i < latest.size(); ++i) buffers_[i].first.set_data(latest[i]);
    });
    for (const auto& [buffer, first] : buffers_) buffer.set_data(first.clone());
    backward(run_again(forward));
  }

 private:
  static std::size_t hash_of_elements(const std::vector<at::Tensor>& tensors) {
    std::size_t hash = 0;
    for (const at::Tensor& tensor : tensors) {
      const at::Tensor dense = tensor.detach().to_dense().cpu().contiguous();
      hash =
          mix_bits(hash) ^ std::hash<std::string_view>{}(
                               {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()});
    }
    return hash;
  }

  void require_unchanged() const {
    for (const auto& [tensor, version] : versions_) {
      if (tensor._version() != version)
        throw_error(
            "an argument or a weight of ddp::recompute has been changed in place, so the block "
            "cannot run again");
    }
  }

  /// All threads share the generators, so the random numbers may not repeat. A CPU shows that in
  /// its outputs. Those of a GPU can differ anyway, so there the generator must end at the same
  /// state.
  std::vector<at::Tensor> run_again(FunctionRef<std::vector<at::Tensor>()> forward) {
    const GeneratorGuard guard{device_};
    generators_.restore();
    const at::ThreadLocalStateGuard settings{settings_};
    std::vector<at::Tensor> outputs = forward();
    if (has_drawn_ &&
        (device_.is_cpu() ? hash_of_elements(outputs) != outputs_hash_
                          : !generators_after_.matches_on_device(GeneratorStates{device_}))) {
      throw_error(
          "a block of ddp::recompute got other random numbers when it ran again, since another "
          "thread draws from libtorch's generator; give a loader's function an at::Generator of "
          "its own");
    }
    return outputs;
  }

  at::Device device_ = at::kCPU;
  GeneratorStates generators_{at::kCPU};
  GeneratorStates generators_after_ = generators_;
  bool has_drawn_ = false;
  std::size_t outputs_hash_ = 0;
  at::ThreadLocalState settings_;
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers_;  // Each comes with its first value.
  std::vector<std::pair<at::Tensor, std::int64_t>> versions_;
};

}  // namespace ddp::detail
