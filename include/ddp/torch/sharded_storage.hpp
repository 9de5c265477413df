#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/shard_handle.hpp"
#include "ddp/torch/private_members.hpp"
#include "ddp/torch/tensors.hpp"

namespace ddp::detail {

/// The storage of a parameter under `Zero3`. It points at the values while they are gathered, and
/// makes libtorch throw at any other time. Views and autograd's saved tensors share it, so they are
/// valid again whenever the values are.
class ShardedStorage final : public c10::StorageImpl {
 public:
  ShardedStorage(std::string_view name, std::size_t bytes, const ParameterMemory& memory)
      : StorageImpl{use_byte_size_t{}, static_cast<std::int64_t>(bytes),
                    at::DataPtr{nullptr, device_of(memory.space)}, nullptr, /*resizable=*/false},
        name_{name} {
    release_data_and_set_meta_custom_data_ptr_error_msg_(describe_absence());
    follow(memory);
  }

  ShardedStorage(const ShardedStorage&) = delete;
  ShardedStorage& operator=(const ShardedStorage&) = delete;
  ~ShardedStorage() override { handle_->set_follower(std::nullopt); }

  /// Returns null for any other kind of storage.
  static ShardedStorage* of(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.has_storage()) return nullptr;
    return dynamic_cast<ShardedStorage*>(tensor.storage().unsafeGetStorageImpl());
  }

  /// Returns a tensor on `storage` that has the type and the layout of `pattern`.
  static at::Tensor tensor_on(c10::Storage storage, const at::Tensor& pattern) {
    const c10::DispatchKeySet keys{pattern.options().device(storage.device()).computeDispatchKey()};
    at::Tensor tensor{
        at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), keys, pattern.dtype())};
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(pattern.sizes(), pattern.strides());
    return tensor;
  }

  /// Follows the handle of a new trainer, or of new buckets, on the same device.
  void follow(const ParameterMemory& memory) {
    if (handle_) handle_->set_follower(std::nullopt);
    handle_ = memory.shard;
    space_ = memory.space;
    handle_->set_follower(follower_);
    follower_(nullptr);
  }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::shared_ptr<ShardHandle>& handle() const { return handle_; }
  [[nodiscard]] const MemorySpace& space() const { return space_; }

  /// Throws unless the values exist now. If their trainer has ended, it assembles them for good.
  void require_values() const {
    if (handle_->is_detached()) static_cast<void>(handle_->value(space_));
    if (this->*member(libtorch::RefusesAccess{})) throw Error{describe_absence()};
  }

 private:
  struct Follower {
    ShardedStorage* self;

    void operator()(std::byte* start) const {
      self->*member(libtorch::RefusesAccess{}) = start == nullptr;
      self->set_data_ptr_noswap({start, self->device()});
    }
  };

  [[nodiscard]] std::string describe_absence() const {
    return concat("the weights ", Quoted{name_},
                  " are sharded by ddp::Zero3. Use them through ddp::run_block or ddp::recompute, "
                  "inside a closure or trainer.evaluate(), or else inside trainer.with_values()");
  }

  std::string name_;
  std::shared_ptr<ShardHandle> handle_;
  MemorySpace space_;
  Follower follower_{this};
};

}  // namespace ddp::detail
