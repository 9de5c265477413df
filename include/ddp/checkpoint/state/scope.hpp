#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "ddp/checkpoint/format/section.hpp"
#include "ddp/checkpoint/state/commits.hpp"
#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// One walk over a job's state.
// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): the functions have no default.
struct Walk {
  enum class Purpose : std::uint8_t {
    save,
    /// A save that tells each trainer that a keeper has it.
    enrol,
    /// A save of all but the trained tensors of the trainer that saves.
    commit,
    /// A save for the sake of those tensors, at any point of a step.
    salvage,
    check,
    fill,
    /// A fill at the start of a step, which goes on where the samplers are.
    refill,
  };

  Purpose purpose;
  /// Whether it wants only the values and buffers.
  bool is_for_weights;
  const World* world;
  /// The trainer's device.
  MemorySpace device;
  FunctionRef<int(const void* address, bool is_on_gpu)> gpu_of;
  FunctionRef<void(const Entry&)> sink;
  /// The named extras that a load leaves alone.
  std::span<const std::string> absent_extras;
  /// The keeper that enrols the trainers.
  KeeperLink enrolling;
};

/// A place in the tree of a job's state. It gives entries their full names, and passes them on.
class Scope {
 public:
  static constexpr int max_depth = 256;

  explicit Scope(const Walk& walk) : walk_{&walk} {}

  [[nodiscard]] bool is_saving() const {
    return walk_->purpose != Walk::Purpose::check && !is_filling();
  }
  [[nodiscard]] bool is_enrolling() const { return walk_->purpose == Walk::Purpose::enrol; }
  [[nodiscard]] bool is_salvaging() const { return walk_->purpose == Walk::Purpose::salvage; }
  [[nodiscard]] bool wants_trained_tensors() const {
    return walk_->purpose != Walk::Purpose::commit || depth_ > 0;
  }
  [[nodiscard]] bool is_filling() const {
    return walk_->purpose == Walk::Purpose::fill || is_refilling();
  }
  [[nodiscard]] bool is_refilling() const { return walk_->purpose == Walk::Purpose::refill; }
  [[nodiscard]] const KeeperLink& enrolling() const { return walk_->enrolling; }
  [[nodiscard]] bool lacks_extra(const std::string& name) const {
    return std::find(walk_->absent_extras.begin(), walk_->absent_extras.end(), name) !=
           walk_->absent_extras.end();
  }
  [[nodiscard]] bool is_for_weights() const { return walk_->is_for_weights; }
  [[nodiscard]] Section section() const { return section_; }
  [[nodiscard]] const std::string& name() const { return name_; }

  [[nodiscard]] Scope below(std::string_view part) const {
    if (depth_ == max_depth)
      throw_error("state nests more than ", max_depth, " deep at ", Quoted{part},
                  "; does it contain itself?");
    Scope child = *this;
    child.name_ += concat(name_.empty() || part.empty() ? "" : ".", part);
    ++child.depth_;
    return child;
  }

  /// A file of its own for the trainer that saves, and a part of the name for any other.
  [[nodiscard]] Scope in(Section section) const {
    if (depth_ > 0) return below(name_of(section));
    Scope child = below({});
    child.section_ = section;
    return child;
  }

  /// `prefix` goes before each name as it is, and must outlive the scope.
  [[nodiscard]] Scope with_prefix(std::string_view prefix) const {
    Scope child = *this;
    child.prefix_ = prefix;
    return child;
  }

  [[nodiscard]] Scope per_rank() const {
    Scope child = *this;
    child.is_per_rank_ = true;
    return child;
  }

  /// Checks that a trainer on `world` can be saved here.
  void require_shared_by(const World& world) const {
    if (&world != walk_->world || is_per_rank_) {
      throw_error("the trainer ", Quoted{name_},
                  " must be on the world of the one that saves it, and not inside ddp::per_rank");
    }
  }

  /// `entry.name` is relative to this scope.
  void emit(Entry entry) const {
    entry.section = section_;
    entry.name = concat(prefix_, below(entry.name).name_);
    if (is_per_rank_) {
      entry.name += concat(rank_mark, walk_->world->rank());
      entry.spread = Spread::per_rank;
    }
    walk_->sink(entry);
  }

  /// The entry for a tensor of which this rank has all.
  [[nodiscard]] Entry whole(std::string_view part, const Tensor& tensor, Spread spread) const {
    return {.name = std::string{part},
            .type = tensor.type,
            .shape = tensor.shape,
            .order = tensor.order,
            // The padding of a `long double` may differ where its value does not.
            .spread = tensor.type.bytes > sizeof(double) ? Spread::from_first_rank : spread,
            .piece = {tensor.value.data(), 0, tensor.shape.size(), space_of(part, tensor)}};
  }

  /// A model that no trainer speaks for.
  void emit_model(ModelRef model) const {
    const ParameterTable layout{model};
    for (const TensorInfo& tensor : layout.tensors()) {
      Entry entry = whole(tensor.name, with_values(tensor),
                          tensor.is_trained ? Spread::promised_alike : Spread::from_first_rank);
      entry.aliases = tensor.aliases;
      emit(std::move(entry));
    }
  }

  /// Saves `number`, or returns the one that was saved.
  [[nodiscard]] std::int64_t recall(std::string_view part, std::int64_t number) const {
    return recall(part, number, /*is_optional=*/false);
  }

  /// The same, but a load that finds none returns `number`.
  [[nodiscard]] std::int64_t recall_if_saved(std::string_view part, std::int64_t number) const {
    return recall(part, number, /*is_optional=*/true);
  }

  [[nodiscard]] std::optional<double> recall_real_if_saved(std::string_view part,
                                                           double number) const {
    // A load starts from a NaN that no setting holds, which then shows that nothing was read.
    constexpr std::uint64_t unread = ~std::uint64_t{0};
    auto bits = is_saving() ? std::bit_cast<std::uint64_t>(number) : unread;
    emit({.name = std::string{part},
          .type = data_type_of<double>(),
          .piece = {writable_bytes_of(bits).data(), 0, 1},
          .is_read_early = true,
          .is_optional = true});
    return bits != unread ? std::optional{std::bit_cast<double>(bits)} : std::nullopt;
  }

  [[nodiscard]] std::string recall(std::string text) const {
    const auto resize = [&](std::size_t length) {
      text.resize(length);
      return reinterpret_cast<std::byte*>(text.data());
    };
    emit({.type = data_type_of<std::uint8_t>(),
          .shape = {text.size()},
          .piece = {resize(text.size()), 0, std::ssize(text)},
          .resize = resize,
          .is_read_early = true});
    return text;
  }

 private:
  [[nodiscard]] Tensor with_values(const TensorInfo& known) const {
    Tensor tensor = known;  // NOLINT(cppcoreguidelines-slicing)
    if (tensor.memory == nullptr) return tensor;
    if (tensor.is_orphan()) tensor.value = tensor.memory->open_value();
    if (is_filling()) tensor.memory->is_torn = false;
    if (is_saving() && tensor.memory->is_torn) {
      throw_error(Quoted{known.name},
                  " is partly updated, since its step failed; use the last checkpoint");
    }
    return tensor;
  }

  [[nodiscard]] std::int64_t recall(std::string_view part, std::int64_t number,
                                    bool is_optional) const {
    emit({.name = std::string{part},
          .type = data_type_of<std::int64_t>(),
          .piece = {writable_bytes_of(number).data(), 0, 1},
          .is_read_early = true,
          .is_optional = is_optional});
    return number;
  }

  [[nodiscard]] MemorySpace space_of(std::string_view part, const Tensor& tensor) const {
    if (tensor.value.size() != tensor.bytes()) {
      throw_error(Quoted{below(part).name_},
                  " has no values: ddp::Zero3 has sharded them, or its storage is null");
    }
    if (tensor.memory != nullptr && tensor.hook == nullptr) return tensor.memory->space;
    const int gpu = tensor.value.empty() ? MemorySpace::host
                                         : walk_->gpu_of(tensor.value.data(), tensor.is_on_gpu);
    if (gpu == MemorySpace::host) return {};
    if (gpu != walk_->device.gpu())
      throw_error(Quoted{below(part).name_},
                  " is on a GPU, and only a trainer on that GPU can reach it");
    return walk_->device;
  }

  const Walk* walk_;
  Section section_ = Section::extras;
  std::string_view prefix_;
  std::string name_;
  bool is_per_rank_ = false;
  int depth_ = 0;
};

}  // namespace ddp::detail
