#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <istream>
#include <locale>
#include <ostream>
#include <ranges>
#include <sstream>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/checkpoint/state/per_rank.hpp"
#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/count.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/storage.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/model/visitor.hpp"

namespace ddp {

class StateVisitor;

namespace detail {

inline StateVisitor visitor_in(Scope scope);

/// Reaches the part of a trainer that checkpoints use.
struct StateAccess {
  template <class T>
  static auto emit(T& trainer, const Scope& scope) -> decltype(trainer.emit_state(scope)) {
    trainer.emit_state(scope);
  }

  static std::int64_t rewrites_of(const auto& trainer) { return trainer.parts_.engine.rewrites(); }
  static std::int64_t rewinds_of(const auto& trainer) { return trainer.parts_.engine.rewinds(); }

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

// NOLINTBEGIN(misc-no-recursion): state nests.
// NOLINTBEGIN(cppcoreguidelines-missing-std-forward): arguments are named, never consumed.

/// The `visit` that `visit_state` is given. A save or a load makes more than one visit, and only
/// the one for which `is_loading()` holds may change anything.
class StateVisitor {
 public:
  /// Whether what is visited has its saved value once `visit` returns.
  [[nodiscard]] bool is_loading() const { return scope_.is_filling(); }

  /// Names a number, an array, a string, a random engine, a model, a trainer, anything with
  /// `visit_state`, a pointer to one, or a range of them.
  template <class T>
  void operator()(std::string_view name, T&& state) const {
    StateVisitor{scope_.below(name)}.take(state);
  }

  /// Saves a setting. A load fails, before it changes anything, if another was saved.
  void expect(std::string_view name, Count setting) const {
    if (const std::int64_t saved = scope_.recall(name, setting); saved != setting) {
      detail::throw_error(detail::Quoted{scope_.below(name).name()}, " was saved as ", saved,
                          " in ", detail::file_name_of(scope_.section()), ", but is ", setting,
                          " here");
    }
  }

 private:
  friend StateVisitor detail::visitor_in(detail::Scope scope);

  explicit StateVisitor(detail::Scope scope) : scope_{std::move(scope)} {}

  template <class T>
  void take(T& state) {
    if constexpr (detail::is_per_rank<T>) {
      StateVisitor{scope_.per_rank()}.take(state.state);
    } else if constexpr (requires { detail::StateAccess::emit(state, scope_); }) {
      detail::StateAccess::emit(state, scope_);
    } else if constexpr (detail::HasMemberState<T> || detail::HasFreeState<T>) {
      take_visited(state);
    } else if constexpr (Model<T>) {
      scope_.emit_model(detail::ModelRef{state});
    } else {
      take_plain(state);
    }
  }

  template <class T>
  void take_visited(T& state) {
    if constexpr (Model<T>) scope_.below("parameters").emit_model(detail::ModelRef{state});
    if constexpr (detail::HasMemberState<T>) {
      state.visit_state(*this);
    } else {
      visit_state(state, *this);
    }
  }

  template <class T>
  void take_plain(T& state) {
    if constexpr (std::is_const_v<T>) {
      static_assert(detail::never<T>, "ddp: a checkpoint cannot load into something const.");
    } else if constexpr (detail::is_parameter<T> || detail::is_buffer<T>) {
      auto model = AsModel<T>{&state};
      take(model);
    } else if constexpr (std::is_enum_v<T>) {
      take_as<std::underlying_type_t<T>>(state);
    } else if constexpr (detail::OneOf<T, Count, FractionalCount>) {
      take_as<decltype(+state)>(state);
    } else if constexpr (detail::Describable<T>) {
      take_numbers(state);
    } else if constexpr (detail::RandomState<T>) {
      take_as_text(state);
    } else if constexpr (std::ranges::range<T>) {
      take_elements(state);
    } else if constexpr (detail::Optional<T>) {
      take_optional(state);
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
  void take_as(T& state) {
    auto number = static_cast<Number>(state);
    take(number);
    if (is_loading()) state = static_cast<T>(number);
  }

  template <class T>
  void take_numbers(T& state) const {
    using Element = detail::StoredElement<T>;
    static_assert(!std::is_const_v<Element>,
                  "ddp: a checkpoint cannot load into a view of const numbers.");
    const detail::Tensor tensor = detail::erase(detail::Name{.text = scope_.name()}, buffer(state));
    detail::Entry entry = scope_.whole({}, tensor, detail::Spread::promised_alike);
    if (std::same_as<Element, char>)
      entry.type = detail::data_type_of<unsigned char>();  // On any processor.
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
  void take_as_text(T& state) const {
    const auto text_of = [](const T& random) {
      std::ostringstream out;
      out.imbue(std::locale::classic());
      out << random;
      return out.str();
    };
    const std::string text = scope_.recall(text_of(state));
    std::istringstream in{text};
    in.imbue(std::locale::classic());
    T saved = state;
    if (!(in >> saved) || text_of(saved) != text) {
      detail::throw_error(detail::Quoted{scope_.name()}, " in ",
                          detail::file_name_of(scope_.section()),
                          " is the state of another type, or of another standard library's");
    }
    if (is_loading()) state = saved;
  }

  template <class T>
  void take_optional(T& optional) const {
    const bool is_set = scope_.recall("is_set", optional ? 1 : 0) != 0;
    if (is_loading() && is_set != static_cast<bool>(optional))
      is_set ? static_cast<void>(optional.emplace()) : optional.reset();
    if (is_set) optional ? (*this)("value", *optional) : (*this)("value", typename T::value_type{});
  }

  template <class T>
  void take_elements(T& range) {
    std::int64_t size = 0;
    if constexpr (detail::Growable<T>) {
      size = scope_.recall("size", std::ssize(range));
      if (is_loading()) range.resize(static_cast<std::size_t>(size));
    }
    std::int64_t index = 0;
    for (auto&& element : range) {
      if (detail::Growable<T> && index == size) break;
      (*this)(detail::concat(index++), element);
    }
    if constexpr (detail::Growable<T>) {
      // While a load only checks, stand-ins take the place of the elements to come.
      while (index < size) (*this)(detail::concat(index++), std::ranges::range_value_t<T>{});
    }
  }

  detail::Scope scope_;
};

// NOLINTEND(cppcoreguidelines-missing-std-forward)
// NOLINTEND(misc-no-recursion)

inline StateVisitor detail::visitor_in(Scope scope) { return StateVisitor{std::move(scope)}; }

}  // namespace ddp
