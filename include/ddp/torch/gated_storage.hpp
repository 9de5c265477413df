#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/core/StorageImpl.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/value_gate.hpp"
#include "ddp/torch/private_members.hpp"

namespace ddp::detail {

/// The storage of a parameter under `overlap_gather`. Each of libtorch's operations first waits for
/// the values among its inputs, so a module needs no change. While the values are in flight, any
/// other access to their memory makes libtorch throw. Views share the storage.
class GatedStorage final : public c10::StorageImpl {
 public:
  /// The memory must be on the host, and its gate must be open.
  GatedStorage(std::string_view name, const ParameterMemory& memory)
      : StorageImpl{use_byte_size_t{}, std::ssize(memory.value.as<std::byte>()),
                    at::DataPtr{nullptr, at::kCPU}, nullptr,
                    /*resizable=*/false},
        values_{memory.value},
        gate_{memory.gate} {
    // Only a process that uses the option pays for this callback.
    [[maybe_unused]] static const at::CallbackHandle callback =
        at::addGlobalCallback(at::RecordFunctionCallback{before_operation}.needsInputs(true).scopes(
            {at::RecordScope::FUNCTION}));
    release_data_and_set_meta_custom_data_ptr_error_msg_(
        concat("the weights ", Quoted{name},
               " have not arrived, under overlap_gather. Either a rank has failed, or their memory "
               "was accessed directly, which needs trainer.with_values()"));
    follower_(/*is_closed=*/false);
    gate_->set_follower(follower_);
  }

  GatedStorage(const GatedStorage&) = delete;
  GatedStorage& operator=(const GatedStorage&) = delete;
  ~GatedStorage() override { gate_->set_follower(std::nullopt); }

  /// Returns null for any other kind of storage.
  static const GatedStorage* of(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.has_storage()) return nullptr;
    return dynamic_cast<const GatedStorage*>(
        tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  }

  [[nodiscard]] ValueGate& gate() const { return *gate_; }

  /// Returns the address of a tensor on this storage, even while its values are in flight.
  [[nodiscard]] void* address_of(const at::Tensor& tensor) const {
    return values_.as<std::byte>().data() + tensor.storage_offset() * tensor.element_size();
  }

 private:
  struct Follower {
    GatedStorage* self;

    /// Setting the pointer makes libtorch take note of the flag.
    void operator()(bool is_closed) const {
      self->*member(libtorch::RefusesAccess{}) = is_closed;
      self->set_data_ptr_noswap({self->values_.as<std::byte>().data(), at::kCPU});
    }
  };

  static void request(const c10::IValue& input) {
    if (const GatedStorage* storage = input.isTensor() ? of(input.toTensor()) : nullptr)
      storage->gate().request();
  }

  static std::unique_ptr<at::ObserverContext> before_operation(const at::RecordFunction& call) {
    try {
      for (const c10::IValue& input : call.*member(libtorch::Inputs{})) {
        request(input);
        if (!input.isList()) continue;
        for (const c10::IValue& element : input.toListRef()) request(element);
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // libtorch would only log this. The gate is still closed, so the operation throws instead.
    }
    return nullptr;
  }

  Memory values_;
  std::shared_ptr<ValueGate> gate_;
  Follower follower_{this};
};

}  // namespace ddp::detail
