#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/posix/guard_pages.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/model/framework_hook.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/model/shard_handle.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/model/tensor_info.hpp"
#include "ddp/model/visitor.hpp"

namespace ddp::detail {

inline bool same_place(std::span<const std::byte> a, std::span<const std::byte> b) {
  return a.size() == b.size() && (a.empty() || a.data() == b.data());
}

/// A model flattened into a table of its distinct tensors, in the order of their first visits. In a
/// pipeline, the table has those of one rank after another, and so is alike on all ranks.
class ParameterTable {
 public:
  /// Throws, naming the tensor, if the model breaks a rule of the visitor.
  explicit ParameterTable(ModelRef model) : model_{model} {
    std::unordered_set<std::string> names;
    std::unordered_map<const void*, std::size_t> by_address;
    model.walk([&](const Name& parts, const Tensor& tensor) {
      if (tensor.memory != nullptr) tensor.memory->await_value();
      std::string name = concat(parts);
      const Partition partition = checked_partition(parts, tensor);
      if (!names.insert(name).second && !partition.is_tied)
        throw_error("the name '", name, "' is visited twice");
      if (tensor.value.size() != tensor.bytes() && !tensor.is_orphan()) {
        throw_error("'", name,
                    "' has no values: ddp::Zero3 has sharded them, or its storage is null");
      }
      // An empty tensor has no address of its own, and so is never tied.
      const void* address = tensor.value.data();
      if (tensor.is_orphan()) address = tensor.shard;
      const std::size_t index =
          tensor.bytes() == 0 ? tensors_.size()
                              : by_address.try_emplace(address, tensors_.size()).first->second;
      visits_.push_back(index);
      if (index == tensors_.size()) {
        add(std::move(name), tensor, partition);
      } else {
        tie(tensors_[index], name, tensor, partition);
      }
    });
    require_no_overlap();
    link_copies(tensors_);
  }

  /// Puts the tensors of a pipeline's other ranks before and after this rank's own. Throws if two
  /// have one name, unless they are tied.
  void add_other_stages(Holder own, std::vector<TensorInfo> before,
                        std::span<const TensorInfo> after) {
    for (TensorInfo& tensor : tensors_) tensor.holder = own;
    for (std::size_t& index : visits_) index += before.size();
    before.insert(before.end(), tensors_.begin(), tensors_.end());
    before.insert(before.end(), after.begin(), after.end());
    tensors_ = std::move(before);
    link_copies(tensors_);
  }

  [[nodiscard]] std::span<const TensorInfo> tensors() const { return tensors_; }
  [[nodiscard]] std::span<FrameworkHook* const> hooks() const { return hooks_; }

  /// Calls `use` for each of this rank's buffers with its current location, since a buffer may move
  /// between steps.
  /// `require_unmoved` must have passed.
  void for_each_buffer(FunctionRef<void(const TensorInfo& known, const Tensor& now)> use) const {
    std::size_t visit = 0;
    std::size_t unseen = visits_.empty() ? 0 : visits_.front();
    model_.walk([&](const Name& /*name*/, const Tensor& now) {
      if (visits_[visit++] != unseen) return;
      if (const TensorInfo& known = tensors_[unseen++]; !known.is_trained) use(known, now);
    });
  }

  void set_group(std::size_t tensor, std::size_t group) { tensors_[tensor].group = group; }

  /// Moves a `Parameter` to new memory, which must already hold its values.
  void set_memory(std::size_t index, ParameterMemory memory) {
    TensorInfo& tensor = tensors_[index];
    if (!tensor.is_value_movable() && !memory.is_value_sharded()) {
      memory.value = Memory{}.share(tensor.value);
      memory.is_value_fixed = true;
    }
    guard_when_freed(tensor.memory->value, tensor);
    guard_when_freed(tensor.memory->grad, tensor);
    tensor.value = memory.value.as<std::byte>();
    tensor.grad = memory.grad.as<std::byte>();
    tensor.shard = memory.shard.get();
    *tensor.memory = std::move(memory);
  }

  /// Tells the frameworks that the trainer has written the values.
  void note_values_written() const {
    for (FrameworkHook* hook : hooks_) hook->note_values_written();
  }

  /// Records that a failure has interrupted an update of the values.
  void mark_torn() const {
    for (const TensorInfo& tensor : tensors_) {
      if (tensor.memory != nullptr) tensor.memory->is_torn = true;
    }
  }

  /// Takes the `Parameter`s out of their flat arrays. Their gradients become zero.
  void move_to_host() {
    for (std::size_t index = 0; index < tensors_.size(); ++index) {
      const TensorInfo& tensor = tensors_[index];
      if (!tensor.is_trained || tensor.memory == nullptr) continue;
      ParameterMemory own{allocate_on_host(tensor.bytes()), allocate_on_host(tensor.bytes())};
      own.space.copy(tensor.value, own.value.as<std::byte>().data(), tensor.memory->space);
      set_memory(index, std::move(own));
    }
  }

  /// Throws, naming the tensor, if the model's parameters are no longer where the table says. It
  /// reads no element and allocates nothing.
  void require_unmoved() const {
    std::size_t visit = 0;
    model_.walk([&](const Name& name, const Tensor& now) {
      if (visit == visits_.size()) {
        throw_error("'", name, "' was added to the model after its trainer was built");
      }
      const TensorInfo& known = tensors_[visits_[visit++]];
      if (!known.is_trained && !now.is_trained) return;  // Buffers may move.
      const bool is_same = same_place(now.value, known.value) && now.shard == known.shard;
      if (now.memory != nullptr && !is_same) throw_replaced(name);
      if (!same_place(now.value, known.value)) throw_moved("the value", name);
      if (!same_place(now.grad, known.grad)) throw_moved("the gradient", name);
      if (now.options != known.options) {
        throw_error("the options of '", name,
                    "' have changed since its trainer was built; to change "
                    "them in a run, save, build a new trainer, and load");
      }
    });
    if (visit < visits_.size()) {
      throw_error("'", tensors_[visits_[visit]].name,
                  "' was removed from the model after its trainer was built");
    }
  }

  /// Returns one line for each visit, with everything that must be equal on all ranks but the
  /// marks. So it does not depend on the size of the tensor group.
  [[nodiscard]] std::string describe() const {
    std::string text;
    const auto add_line = [&](const TensorInfo& tensor) {
      text += concat(tensor.is_trained ? "parameter " : "buffer ", Quoted{tensor.name}, " of ",
                     tensor.type, " ", text_of(tensor.whole_shape().extents()));
      if (tensor.order == Order::column_major) text += ", column-major";
      if (tensor.order == Order::channels_last) text += ", channels last";
      if (tensor.is_tied()) text += ", tied";
      if (tensor.is_constant) text += ", constant";
      if (!tensor.options.weight_decay) text += ", without weight decay";
      if (tensor.options.lr_scale != 1) text += concat(", lr_scale ", tensor.options.lr_scale);
      if (tensor.group > 0) text += concat(", in group ", tensor.group);
      text += '\n';
    };
    if (!tensors_.empty() && tensors_.front().holder.ranks > 1) {
      for (const TensorInfo& tensor : tensors_) add_line(tensor);
    } else {
      for (const std::size_t index : visits_) add_line(tensors_[index]);
    }
    return text;
  }

  [[nodiscard]] std::string describe_marks() const {
    std::string text;
    for (const TensorInfo& tensor : tensors_) {
      const std::string mark = tensor.partition.describe();
      text += concat(Quoted{tensor.name}, mark.empty() ? " without a mark" : mark, "\n");
    }
    return text;
  }

 private:
  void add(std::string name, Tensor tensor, const Partition& partition) {
    if (!is_non_negative(tensor.options.lr_scale)) {
      throw_error("the lr_scale of '", name, "' must be at least 0, not ", tensor.options.lr_scale);
    }
    tensor.mark = nullptr;
    tensors_.push_back({tensor, std::move(name), {}, partition});
    if (tensor.hook != nullptr &&
        std::find(hooks_.begin(), hooks_.end(), tensor.hook) == hooks_.end())
      hooks_.push_back(tensor.hook);
  }

  static void tie(TensorInfo& first, const std::string& name, const Tensor& again,
                  const Partition& partition) {
    const auto refuse = [&](const char* reason) {
      throw_error("'", first.name, "' and '", name, "' ", reason);
    };
    if (!same_place(first.value, again.value)) refuse("overlap in part");
    if (first.is_trained != again.is_trained) refuse("share storage, but one is a buffer");
    if (!same_place(first.grad, again.grad)) refuse("share a value, so they must share a gradient");
    if (first.options != again.options) refuse("are tied, so they must have the same options");
    if (first.partition != partition) refuse("are tied, so they must have the same mark");
    if (first.hook != again.hook) refuse("are tied, so one adapter must visit both");
    ++first.visits;
    if (name != first.name &&
        std::find(first.aliases.begin(), first.aliases.end(), name) == first.aliases.end())
      first.aliases.push_back(name);
    first.is_constant = first.is_constant && again.is_constant;
    if (first.memory == nullptr) first.memory = again.memory;
  }

  /// Ends the process if `old` is used after it is freed. The message names the tensor, unless
  /// `old` is part of a flat array that holds many.
  void guard_when_freed(const Memory& old, const TensorInfo& tensor) const {
    const std::weak_ptr<const void> none;  // Unlike an expired pointer, it has no owner.
    const bool is_in_flat_array = none.owner_before(tensor.memory->trainer);
    guard_pages_.guard_when_freed(
        owner_of(old),
        concat("ddp: a span of ", is_in_flat_array ? "a parameter" : concat(Quoted{tensor.name}),
               " was used after a trainer had moved it; call value() and grad() where you use "
               "them\n"));
  }

  void require_no_overlap() const {
    struct Region {
      std::span<const std::byte> bytes;
      const char* part;
      const std::string* name;
    };
    std::vector<Region> regions;
    for (const TensorInfo& tensor : tensors_) {
      if (!tensor.value.empty()) regions.push_back({tensor.value, "", &tensor.name});
      if (!tensor.grad.empty()) regions.push_back({tensor.grad, "the gradient of ", &tensor.name});
    }
    const std::less<> before;
    std::sort(regions.begin(), regions.end(), [&](const Region& a, const Region& b) {
      return before(a.bytes.data(), b.bytes.data());
    });
    for (std::size_t i = 1; i < regions.size(); ++i) {
      const Region& low = regions[i - 1];
      const Region& high = regions[i];
      if (before(high.bytes.data(), low.bytes.data() + low.bytes.size())) {
        throw_error(low.part, "'", *low.name, "' and ", high.part, "'", *high.name, "' overlap");
      }
    }
  }

  [[noreturn]] static void throw_replaced(const Name& name) {
    throw_error("the parameter '", name, "' has been replaced, or taken by a newer trainer");
  }

  [[noreturn]] static void throw_moved(const char* part, const Name& name) {
    throw_error(part, " of '", name,
                "' has moved or changed size since the trainer was built; write into it in place "
                "(with Eigen, `dw += f()` and not `dw = f()`)");
  }

  ModelRef model_;
  std::vector<TensorInfo> tensors_;
  std::vector<std::size_t> visits_;  // It has the tensor's index for each visit.
  std::vector<FrameworkHook*> hooks_;
  GuardPages guard_pages_;
};

}  // namespace ddp::detail
