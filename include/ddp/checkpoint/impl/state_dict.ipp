#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <locale>
#include <sstream>
#include <utility>

#include "ddp/checkpoint/format/directory.hpp"
#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

DDP_DECL void StateHooks::require_listener_if_elastic(const Supervisor& supervisor) const {
  if (supervisor.elastic() == nullptr || !attached.expired()) return;
  throw_error(
      "in a job with 'min_ranks', each trainer needs its state kept: before its first step, "
      "declare `ddp::LiveState live{trainer, sampler};`, or call resume() on a ddp::Checkpoints");
}

DDP_DECL void StateDict::for_each_entry(Traversal traversal,
                                        FunctionRef<void(const Entry&)> sink) const {
  emit(Scope{*this, traversal, sink});
}

DDP_DECL void StateDict::rewrite(FunctionRef<void(const Entry&)> fill) const {
  supervisor_of(*world).guard([&] {
    if (hooks != nullptr) hooks->begin_rewrite();
    for_each_entry(Traversal::load, fill);
    if (hooks != nullptr) hooks->end_rewrite();
  });
}

DDP_DECL void with_state_of(ModelRef model, FunctionRef<void(const StateDict&)> use) {
  World alone = make_world({}, {});
  use({.world = &alone,
       .gpu_of = [](const void*, bool is_on_gpu) { return is_on_gpu ? 0 : MemorySpace::host; },
       .emit = [&](const Scope& scope) { scope.in_section(Section::model).emit_model(model); }});
}

DDP_DECL std::vector<std::string> resolve_extra_names(std::span<const std::string* const> given) {
  std::vector<std::string> names;
  for (int unnamed = 0; const std::string* name : given) {
    if (name == nullptr) {
      names.push_back(concat(unnamed++));
      continue;
    }
    if (name->empty() || is_unnamed_extra(*name) || name->find_first_of(".@") != std::string::npos)
      throw_error("an extra cannot be named ", Quoted{*name},
                  "; start with a letter, and use no '.' or '@'");
    if (std::find(names.begin(), names.end(), *name) != names.end())
      throw_error("two extras are named ", Quoted{*name});
    names.push_back(*name);
  }
  return names;
}

DDP_DECL bool Scope::lacks_extra(const std::string& name) const {
  return std::find(state_->absent_extras.begin(), state_->absent_extras.end(), name) !=
         state_->absent_extras.end();
}

DDP_DECL Scope Scope::child(std::string_view part) const {
  constexpr int max_depth = 256;
  if (depth_ == max_depth)
    throw_error("state nests more than ", max_depth, " deep at ", Quoted{part},
                "; does it contain itself?");
  Scope scope = *this;
  scope.name_ += concat(name_.empty() || part.empty() ? "" : ".", part);
  ++scope.depth_;
  return scope;
}

DDP_DECL Scope Scope::in_section(Section section) const {
  if (depth_ > 0) return child(name_of(section));
  Scope scope = child({});
  scope.section_ = section;
  return scope;
}

DDP_DECL Scope Scope::per_rank() const {
  Scope scope = *this;
  scope.is_per_rank_ = true;
  return scope;
}

DDP_DECL Scope Scope::cursor() const {
  Scope scope = *this;
  scope.is_cursor_ = true;
  return scope;
}

DDP_DECL void Scope::require_same_world(const World& world) const {
  if (&world != state_->world || is_per_rank_) {
    throw_error("the trainer ", Quoted{name_},
                " must be on the world of the one that saves it, and not inside ddp::per_rank");
  }
}

DDP_DECL Entry Scope::whole_entry(std::string_view part, const Tensor& tensor,
                                  Distribution distribution) const {
  return {
      .name = std::string{part},
      .type = tensor.type,
      .shape = tensor.shape,
      .order = tensor.order,
      // The padding of a `long double` may differ where its value does not.
      .distribution = tensor.type.bytes > sizeof(double) ? Distribution::from_rank_0 : distribution,
      .slice = {tensor.value.data(), 0, tensor.shape.size(), space_of(part, tensor)}};
}

DDP_DECL void Scope::emit(Entry entry) const {
  entry.section = section_;
  entry.is_cursor = is_cursor_;
  entry.name = concat(state_->prefix, child(entry.name).name_);
  if (is_per_rank_) {
    entry.name += concat(rank_suffix, state_->world->rank());
    entry.distribution = Distribution::per_rank;
    entry.partition = {};
  }
  sink_(entry);
}

DDP_DECL void Scope::emit_model(ModelRef model) const {
  const ParameterTable layout{model};
  for (const TensorInfo& tensor : layout.tensors()) {
    Entry entry =
        whole_entry(tensor.name, with_values(tensor),
                    tensor.is_trained ? Distribution::assumed_equal : Distribution::from_rank_0);
    entry.aliases = tensor.aliases;
    entry.partition = tensor.partition;
    entry.is_copy = tensor.is_copy;
    emit(std::move(entry));
  }
}

DDP_DECL std::int64_t Scope::save_or_load(std::string_view part, std::int64_t number,
                                          bool is_optional) const {
  emit({.name = std::string{part},
        .type = data_type_of<std::int64_t>(),
        .slice = {writable_bytes_of(number).data(), 0, 1},
        .is_read_early = true,
        .is_optional = is_optional});
  return number;
}

DDP_DECL std::optional<double> Scope::save_or_load_optional_real(std::string_view part,
                                                                 double number) const {
  // A load starts from a NaN that no setting holds. If that remains, nothing was read.
  constexpr std::uint64_t unread = ~std::uint64_t{0};
  auto bits = is_saving() ? std::bit_cast<std::uint64_t>(number) : unread;
  emit({.name = std::string{part},
        .type = data_type_of<double>(),
        .slice = {writable_bytes_of(bits).data(), 0, 1},
        .is_read_early = true,
        .is_optional = true});
  return bits != unread ? std::optional{std::bit_cast<double>(bits)} : std::nullopt;
}

DDP_DECL void Scope::save_or_load_text(FunctionRef<void(std::ostream&)> print,
                                       FunctionRef<void(std::istream&)> parse) const {
  const auto printed = [&] {
    std::ostringstream out;
    out.imbue(std::locale::classic());
    print(out);
    return out.str();
  };
  std::string text = printed();
  const auto resize = [&](std::size_t length) {
    text.resize(length);
    return reinterpret_cast<std::byte*>(text.data());
  };
  emit({.type = data_type_of<std::uint8_t>(),
        .shape = {text.size()},
        .slice = {resize(text.size()), 0, std::ssize(text)},
        .resize = resize,
        .is_read_early = true});
  std::istringstream in{text};
  in.imbue(std::locale::classic());
  parse(in);
  if (in && printed() == text) return;
  throw_error(Quoted{name_}, " in ", file_name_of(section_),
              " is the state of another type, or of another standard library's");
}

DDP_DECL void Scope::save_or_load_archive(FunctionRef<std::string()> write,
                                          FunctionRef<void(const std::string&)> read) const {
  // Like the main trainer's tensors, it is left out of a commit, and added by the snapshot.
  if (is_attaching() || (is_committing() && section_ != Section::extras)) return;
  const bool is_for_file = traversal_ == Traversal::save;
  if (is_for_file && state_->world->rank() != 0) return;
  std::string bytes = is_saving() ? write() : std::string{};
  const auto resize = [&](std::size_t length) {
    bytes.resize(length);
    return reinterpret_cast<std::byte*>(bytes.data());
  };
  emit({.type = data_type_of<std::uint8_t>(),
        .shape = {bytes.size()},
        .distribution = is_for_file ? Distribution::per_rank : Distribution::replicated,
        .slice = {resize(bytes.size()), 0, std::ssize(bytes)},
        .resize = resize});
  if (is_loading()) read(bytes);
}

DDP_DECL void Scope::expect(std::string_view part, std::int64_t setting) const {
  if (const std::int64_t saved = save_or_load(part, setting); saved != setting) {
    throw_error(Quoted{child(part).name_}, " was saved as ", saved, " in ", file_name_of(section_),
                ", but is ", setting, " here");
  }
}

DDP_DECL Tensor Scope::with_values(const TensorInfo& known) const {
  Tensor tensor = known;  // NOLINT(cppcoreguidelines-slicing)
  if (tensor.memory == nullptr) return tensor;
  if (tensor.is_orphan()) tensor.value = tensor.memory->open_value();
  if (is_loading()) tensor.memory->is_torn = false;
  if (is_saving() && tensor.memory->is_torn) throw_torn(known.name);
  return tensor;
}

DDP_DECL MemorySpace Scope::space_of(std::string_view part, const Tensor& tensor) const {
  if (tensor.value.size() != tensor.bytes()) {
    throw_error(Quoted{child(part).name_},
                " has no values: ddp::Zero3 has sharded them, or its storage is null");
  }
  if (tensor.memory != nullptr && tensor.hook == nullptr) return tensor.memory->space;
  const int gpu = tensor.value.empty() ? MemorySpace::host
                                       : state_->gpu_of(tensor.value.data(), tensor.is_on_gpu);
  if (gpu == MemorySpace::host) return {};
  if (gpu != state_->device.gpu())
    throw_error(Quoted{child(part).name_},
                " is on a GPU, and only a trainer on that GPU can reach it");
  return state_->device;
}

}  // namespace ddp::detail
