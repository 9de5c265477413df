#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <istream>
#include <ostream>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/count.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/storage.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/model/visitor.hpp"

namespace ddp {

class StateVisitor;

namespace detail {

/// In these two wrappers, `T` is a reference, or the type of a view that was passed as a temporary.
template <class T>
struct PerRank {
  T state;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
};

template <class T>
struct NamedExtra {
  std::string name;
  T state;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
};

inline StateVisitor visitor_in(Scope scope);
inline const Scope& scope_of(const StateVisitor& visit);

/// Identifies a trainer's state. The step alone does not, since a load may restore an earlier one.
struct StateVersion {
  std::int64_t step = 0;
  /// How often something other than a step has written the state.
  std::int64_t rewrites = 0;
  /// How many of those rewrites were loads of an earlier step.
  std::int64_t rewinds = 0;

  friend bool operator==(const StateVersion&, const StateVersion&) = default;
};

/// Gives checkpoints access to the private members of a trainer.
struct StateAccess {
  template <class T>
  static auto emit(T& trainer, const Scope& scope) -> decltype(trainer.emit_state(scope)) {
    trainer.emit_state(scope);
  }

  static StateVersion version_of(const auto& trainer) {
    return {trainer.steps(), trainer.core_.rewrites(), trainer.core_.rewinds()};
  }

  template <class... Extras>
  static auto state_of(auto& trainer, Extras&&... extras) {
    return trainer.state_with(std::forward<Extras>(extras)...);
  }
};

template <class T>
concept HasMemberState = requires(T& state, StateVisitor& visit) { state.visit_state(visit); };

template <class T>
concept HasFreeState = requires(T& state, StateVisitor& visit) { visit_state(state, visit); };

/// A random engine or distribution, as the standard library has them.
template <class T>
concept RandomState = std::copyable<T> && requires(T& state, std::istream& in, std::ostream& out) {
  typename T::result_type;
  out << state;
  in >> state;
};

template <class T>
concept Growable =
    std::ranges::range<T> && std::default_initializable<std::ranges::range_value_t<T>> &&
    requires(T& range) { range.resize(range.size()); };

template <class T>
concept Optional = Nullable<T> && std::default_initializable<typename T::value_type> &&
                   requires(T& optional) { optional.emplace(); };

}  // namespace detail

/// Marks state that differs between the ranks, so that a checkpoint keeps each rank's. It can be
/// loaded only on as many ranks as saved it.
template <class T>
[[nodiscard]] detail::PerRank<T> per_rank(T&& state) {
  return {std::forward<T>(state)};
}

/// Gives an extra a name, which a checkpoint uses in place of its position. A load leaves the extra
/// as it is if the checkpoint is older than the extra. A name starts with a letter, and has no dot.
template <class T>
[[nodiscard]] detail::NamedExtra<T> named(std::string name, T&& state) {
  return {std::move(name), std::forward<T>(state)};
}

// NOLINTBEGIN(misc-no-recursion): state nests.
// NOLINTBEGIN(cppcoreguidelines-missing-std-forward): arguments are named, never consumed.

/// The argument of `visit_state`. A save or a load calls that function more than once, and only the
/// call in which `is_loading()` holds may change anything.
class StateVisitor {
 public:
  /// Returns whether each visited object has its saved value once `visit` returns.
  [[nodiscard]] bool is_loading() const { return scope_.is_loading(); }

  /// Saves or loads a number, an array, a string, a random engine, a model, a trainer, anything
  /// with `visit_state`, a pointer to one of these, or a range of them.
  template <class T>
  void operator()(std::string_view name, T&& state) const {
    StateVisitor{scope_.child(name)}.dispatch(state);
  }

  /// Saves a setting. A load fails, before it changes anything, if another value was saved.
  void expect(std::string_view name, Count setting) const { scope_.expect(name, setting); }

 private:
  friend StateVisitor detail::visitor_in(detail::Scope scope);
  friend const detail::Scope& detail::scope_of(const StateVisitor& visit);

  explicit StateVisitor(detail::Scope scope) : scope_{std::move(scope)} {}

  template <class T>
  void dispatch(T& state) {
    if constexpr (detail::is_a<T, detail::PerRank>) {
      StateVisitor{scope_.per_rank()}.dispatch(state.state);
    } else if constexpr (requires { detail::StateAccess::emit(state, scope_); }) {
      detail::StateAccess::emit(state, scope_);
    } else if constexpr (detail::HasMemberState<T> || detail::HasFreeState<T>) {
      visit_custom(state);
    } else if constexpr (Model<T>) {
      scope_.emit_model(detail::ModelRef{state});
    } else {
      visit_value(state);
    }
  }

  template <class T>
  void visit_custom(T& state) {
    if constexpr (Model<T>) scope_.child("parameters").emit_model(detail::ModelRef{state});
    if constexpr (detail::HasMemberState<T>) {
      state.visit_state(*this);
    } else {
      visit_state(state, *this);
    }
  }

  template <class T>
  void visit_value(T& state) {
    if constexpr (std::is_const_v<T>) {
      static_assert(detail::never<T>, "ddp: a checkpoint cannot load into something const.");
    } else if constexpr (detail::is_parameter<T> || detail::is_buffer<T>) {
      auto model = AsModel<T>{&state};
      dispatch(model);
    } else if constexpr (std::is_enum_v<T>) {
      visit_as<std::underlying_type_t<T>>(state);
    } else if constexpr (detail::OneOf<T, Count, FractionalCount>) {
      visit_as<decltype(+state)>(state);
    } else if constexpr (detail::Describable<T>) {
      visit_numbers(state);
    } else if constexpr (detail::RandomState<T>) {
      visit_as_text(state);
    } else if constexpr (std::ranges::range<T>) {
      visit_elements(state);
    } else if constexpr (detail::Optional<T>) {
      visit_optional(state);
    } else if constexpr (detail::Nullable<T>) {
      expect("is_set", state ? 1 : 0);
      if (state) (*this)("value", *state);
    } else {
      static_assert(detail::never<T>,
                    "ddp: a checkpoint cannot hold this type. Give it a member such as `void "
                    "visit_state(auto&& visit) { visit(\"best\", best); }`. For Eigen objects, "
                    "include <ddp/eigen.hpp>.");
    }
  }

  template <class P>
  struct AsModel {
    P* parameter;
    void visit_parameters(auto&& visit) const { visit("", *parameter); }
  };

  template <class Number, class T>
  void visit_as(T& state) {
    auto number = static_cast<Number>(state);
    dispatch(number);
    if (is_loading()) state = static_cast<T>(number);
  }

  template <class T>
  void visit_numbers(T& state) const {
    using Element = detail::StoredElement<T>;
    static_assert(!std::is_const_v<Element>,
                  "ddp: a checkpoint cannot load into a view of const numbers.");
    const detail::Tensor tensor = detail::erase(detail::Name{.text = scope_.name()}, buffer(state));
    detail::Entry entry = scope_.whole_entry({}, tensor, detail::Distribution::assumed_equal);
    // The sign of `char` depends on the processor, and the file must not.
    if (std::same_as<Element, char>) entry.type = detail::data_type_of<unsigned char>();
    if constexpr (requires { state.resize(state.capacity()); }) {
      const auto resize = [&](std::size_t length) {
        state.resize(length);
        return reinterpret_cast<std::byte*>(state.data());
      };
      entry.resize = resize;
      scope_.emit(std::move(entry));
    } else {
      scope_.emit(std::move(entry));
    }
  }

  template <class T>
  void visit_as_text(T& state) const {
    T saved = state;
    scope_.save_or_load_text([&](std::ostream& out) { out << saved; },
                             [&](std::istream& in) { in >> saved; });
    if (is_loading()) state = saved;
  }

  template <class T>
  void visit_optional(T& optional) const {
    const bool is_set = scope_.save_or_load("is_set", optional ? 1 : 0) != 0;
    if (is_loading() && is_set != static_cast<bool>(optional))
      is_set ? static_cast<void>(optional.emplace()) : optional.reset();
    if (is_set) optional ? (*this)("value", *optional) : (*this)("value", typename T::value_type{});
  }

  template <class T>
  void visit_elements(T& range) {
    std::int64_t size = 0;
    if constexpr (detail::Growable<T>) {
      size = scope_.save_or_load("size", std::ssize(range));
      if (is_loading()) range.resize(static_cast<std::size_t>(size));
    }
    std::int64_t index = 0;
    for (auto&& element : range) {
      if (detail::Growable<T> && index == size) break;
      (*this)(detail::concat(index++), element);
    }
    if constexpr (detail::Growable<T>) {
      // While a load validates, temporaries stand in for the elements that it will add.
      while (index < size) (*this)(detail::concat(index++), std::ranges::range_value_t<T>{});
    }
  }

  detail::Scope scope_;
};

// NOLINTEND(cppcoreguidelines-missing-std-forward)
// NOLINTEND(misc-no-recursion)

namespace detail {

inline StateVisitor visitor_in(Scope scope) { return StateVisitor{std::move(scope)}; }
inline const Scope& scope_of(const StateVisitor& visit) { return visit.scope_; }

/// Whether `T`, as deduced for a forwarding reference, refers to something that outlives the call.
template <class T>
inline constexpr bool is_lasting =
    std::is_lvalue_reference_v<T> || std::is_pointer_v<T> || is_buffer<T> || LastingStorage<T> ||
    std::ranges::borrowed_range<T> || HasMemberState<T> || HasFreeState<T>;
template <class T>
inline constexpr bool is_lasting<PerRank<T>> = is_lasting<T>;
template <class T>
inline constexpr bool is_lasting<NamedExtra<T>> = is_lasting<T>;

template <class... Extras>
void require_lasting() {
  static_assert(
      (is_lasting<Extras> && ...),
      "ddp: a checkpoint cannot load into a temporary. Pass a variable, or a view of one.");
}

/// Returns the names under which a checkpoint keeps `extras`. The unnamed ones are numbered.
template <class... Extras>
std::vector<std::string> names_of_extras(const Extras&... extras) {
  [[maybe_unused]] const auto name_of = []<class T>(const T& extra) -> const std::string* {
    if constexpr (is_a<T, NamedExtra>) return &extra.name;
    return nullptr;
  };
  return resolve_extra_names(std::array<const std::string*, sizeof...(Extras)>{name_of(extras)...});
}

template <class T>
void emit_extra(const Scope& scope, const std::string& name, T& extra) {
  if constexpr (is_a<T, NamedExtra>) {
    if (!scope.lacks_extra(name)) visitor_in(scope)(name, extra.state);
  } else {
    visitor_in(scope)(name, extra);
  }
}

/// Returns a function that emits a trainer, and then its extras under their names. It keeps
/// references to the extras that are variables, and copies of temporary views.
template <class... Extras>
auto with_extras(auto& trainer, const std::vector<std::string>& names, Extras&&... extras) {
  // NOLINTNEXTLINE(misc-const-correctness): its copy is written through.
  std::tuple<Extras...> kept{std::forward<Extras>(extras)...};
  return [&trainer, names, kept](const Scope& scope) mutable {
    StateAccess::emit(trainer, scope);
    [[maybe_unused]] auto name = names.begin();
    std::apply([&](auto&... extra) { (emit_extra(scope, *name++, extra), ...); }, kept);
  };
}

}  // namespace detail
}  // namespace ddp
