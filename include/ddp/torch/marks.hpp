/// Puts the marks of `ddp/model/split.hpp` on libtorch's tensors, where a `TorchModel` finds them.
#pragma once

#include <ATen/ATen.h>

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "ddp/error.hpp"
#include "ddp/model/partition.hpp"
#include "ddp/model/split.hpp"
#include "ddp/torch/modules.hpp"

namespace ddp {
namespace detail {

/// The marks of all tensors in the process. A tensor keeps its mark when its data is replaced, as
/// by `Module::to`. Any thread may use it.
class TensorMarks {
 public:
  static TensorMarks& all() {
    static TensorMarks marks;
    return marks;
  }

  void set(const at::Tensor& tensor, const Partition& partition) {
    const std::lock_guard lock{mutex_};
    if (marked_.size() >= 2 * kept_) {
      std::erase_if(marked_, [](const auto& old) { return old.second.tensor.expired(); });
      kept_ = marked_.size();
    }
    marked_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                             Marked{WeakTensor{tensor.getIntrusivePtr()}, partition});
  }

  /// Returns null for a tensor without a mark. The result is valid as long as the tensor is.
  [[nodiscard]] const Partition* find(const at::Tensor& tensor) const {
    const std::lock_guard lock{mutex_};
    const auto found = marked_.find(tensor.unsafeGetTensorImpl());
    return found != marked_.end() ? &found->second.partition : nullptr;
  }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Marked {
    WeakTensor tensor;  // It keeps another tensor from getting the same address.
    Partition partition;
  };

  mutable std::mutex mutex_;
  std::unordered_map<const c10::TensorImpl*, Marked> marked_;
  std::size_t kept_ = 0;  // The number of marks after expired ones were last removed.
};

/// Copies this rank's part of `whole` into `part`.
inline void copy_part(const at::Tensor& whole, const Partition& partition, const at::Tensor& part) {
  if (!partition.is_split()) return static_cast<void>(part.copy_(whole));
  std::int64_t own = 0;
  std::int64_t first = 0;
  for (const Partition::Block& block : partition.blocks) {
    const auto [start, size] = partition.range_in(block);
    part.narrow(partition.dimension, own, size)
        .copy_(whole.narrow(partition.dimension, first + start, size));
    own += size;
    first += block.units * block.width;
  }
}

}  // namespace detail

/// Marks a parameter or a buffer, before a trainer is built. `tied` may be added to another mark.
inline void mark(const at::Tensor& tensor, const Mark& mark) {
  if (!tensor.defined()) detail::throw_error("ddp::mark was given an undefined tensor");
  const detail::Partition* old = detail::TensorMarks::all().find(tensor);
  detail::TensorMarks::all().set(tensor, detail::partition_of(mark).combined_with(
                                             old != nullptr ? *old : detail::Partition{}));
}

/// Marks each parameter of a module that has no mark yet, such as a norm's with `partial_gradient`.
template <detail::ModuleLike M>
void mark(const M& module, const Mark& given) {
  for (const auto& named :
       detail::named_tensors(detail::module_in(module), detail::TensorRole::parameter)) {
    if (detail::partition_of(given).is_tied ||
        detail::TensorMarks::all().find(named.second) == nullptr)
      mark(named.second, given);
  }
}

/// Returns a marked copy of this rank's part of `whole`, to register as a parameter or a buffer.
/// `whole` may be on the meta device.
[[nodiscard]] inline at::Tensor part_of(const at::Tensor& whole, const Mark& given) {
  const detail::Partition& partition = detail::partition_of(given);
  std::vector<std::int64_t> extents = whole.sizes().vec();
  if (partition.dimension != detail::Partition::no_dimension) {
    if (partition.dimension >= whole.dim() ||
        whole.size(partition.dimension) != partition.whole_extent()) {
      detail::throw_error("ddp::part_of needs ", partition.whole_extent(), " indices in dimension ",
                          partition.dimension, ", but the shape is ", detail::text_of(extents));
    }
    extents[static_cast<std::size_t>(partition.dimension)] = partition.extent();
  }
  at::Tensor part = at::empty(extents, whole.options());
  if (!whole.is_meta()) detail::copy_part(whole.detach(), partition, part);
  mark(part, given);
  return part;
}

}  // namespace ddp
