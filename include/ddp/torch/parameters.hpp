#pragma once

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ddp/data/seed.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/shard_handle.hpp"
#include "ddp/torch/gated_storage.hpp"
#include "ddp/torch/generators.hpp"
#include "ddp/torch/marks.hpp"
#include "ddp/torch/modules.hpp"
#include "ddp/torch/sharded_storage.hpp"
#include "ddp/torch/tensors.hpp"

namespace ddp::detail {

/// A libtorch parameter under one of its names. A tied parameter has a leaf for each name.
struct TorchLeaf {
  std::string name;
  at::Tensor tensor;
  ParameterMemory* memory = nullptr;
};

/// Returns whether the tensor's own storage has its elements for good.
inline bool has_elements(const at::Tensor& tensor) {
  return !tensor.is_meta() && ShardedStorage::of(tensor) == nullptr;
}

/// Returns an address that tied parameters share.
inline const void* identity_of(const at::Tensor& tensor) {
  if (const GatedStorage* storage = GatedStorage::of(tensor)) return storage->address_of(tensor);
  if (has_elements(tensor)) return tensor.const_data_ptr();
  if (tensor.storage().nbytes() != tensor.nbytes()) return tensor.unsafeGetTensorImpl();
  return tensor.storage().unsafeGetStorageImpl();
}

/// Does what `set_data` does, also to and from the meta device.
inline void replace_data(const at::Tensor& tensor, const at::Tensor& data) {
  if (tensor.is_meta() == data.is_meta()) return tensor.set_data(data);
  tensor.unsafeGetTensorImpl()->shallow_copy_from(data.getIntrusivePtr());
}

/// Moves the trained ones to the meta device. Those that are tied stay so.
inline void move_to_meta(const NamedTensors& parameters) {
  std::unordered_map<const void*, at::Tensor> tied;
  for (const auto& [name, parameter] : parameters) {
    if (parameter.is_meta() || !parameter.requires_grad() || parameter.numel() == 0) continue;
    at::Tensor& meta = tied[identity_of(parameter)];
    if (!meta.defined()) meta = at::empty_like(parameter, at::device(at::kMeta));
    replace_data(parameter, meta.sizes() == parameter.sizes()
                                ? meta
                                : meta.as_strided(parameter.sizes(), parameter.strides()));
  }
}

/// Gives each of a module's trained parameters a `ParameterMemory`, and points the parameters at
/// the memory that a trainer puts there.
class TorchParameters {
 public:
  using Initialize = std::function<void(const std::string& name, const at::Tensor& parameter)>;

  explicit TorchParameters(Initialize initialize) : initialize_{std::move(initialize)} {}

  /// Returns whether a trainer has taken the parameter, or will give it its first values.
  static bool is_adopted(const ParameterMemory& memory) {
    return !memory.value.as<std::byte>().empty() || memory.is_value_sharded();
  }

  /// Returns null for a parameter that is not trained.
  ParameterMemory* memory_of(const std::string& name, const at::Tensor& parameter) {
    if (parameter.is_meta() && !parameter.requires_grad())
      throw_error(
          "'", name,
          "' is frozen, so it cannot be on the meta device; freeze it once the trainer is built");
    if (!parameter.is_meta()) require_plain(name, parameter);
    if (parameter.numel() == 0) return nullptr;
    auto& memory = memories_[identity_of(parameter)];
    if (!memory) memory = std::make_unique<ParameterMemory>();
    // Another `TorchModel`'s trainer may be gathering the values, behind a gate of its own.
    if (const GatedStorage* storage = GatedStorage::of(parameter);
        storage != nullptr && &storage->gate() != memory->gate.get())
      storage->gate().open();
    if (is_adopted(*memory)) return memory.get();
    if (const ShardedStorage* storage = ShardedStorage::of(parameter)) {
      memory->shard = storage->handle();  // Another `TorchModel` has had it.
      memory->space = storage->space();
    } else if (parameter.is_meta()) {
      memory->shard = defer(name, parameter);
    } else if (parameter.storage().nbytes() > parameter.nbytes() ||
               parameter.storage().use_count() > 1) {
      memory->is_value_fixed = true;
    }
    return parameter.requires_grad() || is_adopted(*memory) ? memory.get() : nullptr;
  }

  std::vector<TorchLeaf> leaves_among(const NamedTensors& parameters) {
    std::vector<TorchLeaf> found;
    for (const auto& [name, tensor] : parameters) {
      if (ParameterMemory* memory = memory_of(name, tensor))
        found.push_back({name, tensor, memory});
    }
    return found;
  }

  /// Call it when a trainer has replaced the leaves' memory. It forgets all other tensors.
  void rebind(std::span<const TorchLeaf> leaves) {
    require_movable(leaves);
    std::unordered_map<const ParameterMemory*, std::unique_ptr<ParameterMemory>> by_memory;
    for (auto& [identity, memory] : memories_) by_memory.emplace(memory.get(), std::move(memory));
    memories_.clear();
    std::unordered_map<const ParameterMemory*, c10::Storage> storages;
    for (const TorchLeaf& leaf : leaves) {
      if (leaf.memory->is_value_sharded()) {
        shard(leaf, storages[leaf.memory]);
      } else if (leaf.memory->gate) {
        c10::Storage& storage = storages[leaf.memory];
        if (!storage)
          storage = c10::Storage{c10::make_intrusive<GatedStorage>(leaf.name, *leaf.memory)};
        replace_data(leaf.tensor, ShardedStorage::tensor_on(storage, leaf.tensor));
      } else if (!leaf.memory->is_value_fixed) {
        replace_data(leaf.tensor, tensor_like(leaf.tensor, *leaf.memory));
      }
      if (auto& memory = by_memory[leaf.memory])
        memories_[identity_of(leaf.tensor)] = std::move(memory);
    }
  }

 private:
  /// Returns a handle that makes the first values when a trainer asks for them. Their random
  /// numbers follow from the name, so they do not depend on the order in which it asks.
  [[nodiscard]] std::shared_ptr<ShardHandle> defer(const std::string& name,
                                                   const at::Tensor& parameter) const {
    if (!initialize_) {
      throw_error("'", name,
                  "' is on the meta device, so it has no values; give the ddp::TorchModel "
                  "an .initialize function");
    }
    auto handle = std::make_shared<ShardHandle>(name, 0, parameter.nbytes(), /*covers_value=*/true);
    const Partition* mark = TensorMarks::all().find(parameter);
    handle->set_recovery([partition = mark != nullptr ? *mark : Partition{}, name,
                          form = parameter.variable_data(), initialize = initialize_](
                             std::byte* to, const MemorySpace& space, World* /*world*/) {
      const at::NoGradGuard no_grad;
      const GeneratorGuard seeded{at::kCPU, derive_seed(torch_seed(), hash_of(name))};
      const at::Tensor values = at::zeros_like(form, at::device(at::kCPU));
      const Shape whole = partition.whole_shape(Shape::of(form.sizes().vec()));
      const at::IntArrayRef extents{whole.extents().data(), whole.extents().size()};
      const at::Tensor given =
          partition.is_split() ? values.new_zeros(extents) : values.variable_data();
      initialize(name, given);
      // The function may have replaced the tensor's memory, as `set_data` does.
      if (given.sizes() != extents)
        throw_error("the function .initialize has changed the shape of '", name, "'");
      if (!given.is_set_to(values))
        copy_part(given.is_alias_of(values) ? given.clone() : given, partition, values);
      space.copy({static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()}, to, {});
    });
    return handle;
  }

  /// Throws if a tensor that is not among the leaves would be left with a parameter's old memory.
  static void require_movable(std::span<const TorchLeaf> leaves) {
    std::unordered_map<const void*, std::unordered_set<const void*>> users;
    for (const TorchLeaf& leaf : leaves)
      users[leaf.tensor.storage().unsafeGetStorageImpl()].insert(leaf.tensor.unsafeGetTensorImpl());
    for (const auto& [name, tensor, memory] : leaves) {
      const c10::Storage& storage = tensor.storage();
      if (memory->is_value_fixed || !has_elements(tensor) ||
          storage.use_count() == users[storage.unsafeGetStorageImpl()].size())
        continue;
      throw_error(
          "'", name,
          "' must move to new memory, but a view or a graph still uses the old; take views ",
          memory->is_value_sharded() ? "" : "before the first trainer is built, or ",
          "where you use them");
    }
  }

  /// `storage` is that of an earlier leaf with the same memory, if there is one.
  static void shard(const TorchLeaf& leaf, c10::Storage& storage) {
    ShardedStorage* own = ShardedStorage::of(leaf.tensor);
    if (own != nullptr && own->device() == device_of(leaf.memory->space))
      return own->follow(*leaf.memory);
    if (!storage)
      storage = c10::Storage{
          c10::make_intrusive<ShardedStorage>(leaf.name, leaf.tensor.nbytes(), *leaf.memory)};
    replace_data(leaf.tensor, ShardedStorage::tensor_on(storage, leaf.tensor));
  }

  Initialize initialize_;
  std::unordered_map<const void*, std::unique_ptr<ParameterMemory>> memories_;  // By `identity_of`.
};

}  // namespace ddp::detail
