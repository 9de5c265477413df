#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "ddp/detail/meta.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/split.hpp"
#include "ddp/model/storage.hpp"

namespace ddp {
namespace detail {

/// A dotted name such as `blocks.0.w`, kept as a chain of parts on the stack. Every step walks the
/// model, and only an error needs a name spelled out.
struct Name {
  const Name* parent = nullptr;
  std::string_view text{};
  std::int64_t index = -1;  // It replaces `text` for an element of a range.
};

inline void append(std::string& text, const Name& name) {  // NOLINT(misc-no-recursion)
  const std::size_t start = text.size();
  if (name.parent != nullptr) append(text, *name.parent);
  const std::string part = name.index >= 0 ? concat(name.index) : std::string{name.text};
  if (text.size() > start && !part.empty()) text += '.';
  text += part;
}

class FrameworkHook;

/// One `visit` of a trained tensor, whichever form the model used.
template <class T>
struct VisitedParameter {
  Storage<T> value;
  Storage<T> grad;
  ParameterOptions options;
  ParameterMemory* memory = nullptr;  // It is set for a `Parameter` or a framework's tensor.
  FrameworkHook* hook = nullptr;
  const Partition* mark = nullptr;  // It is valid only during the visit.
};

/// What may follow a tensor in a call of `visit`.
template <class T>
concept Attribute = OneOf<std::remove_cvref_t<T>, ParameterOptions, Mark>;

template <class T>
inline constexpr bool is_parameter = is_a<T, Parameter>;

template <class Sink>
class Visitor;

/// A sink receives each tensor of a model, as a `VisitedParameter` or a `Buffer`, with its name.
struct IgnoreTensors {
  void operator()(const Name& /*name*/, const auto& /*tensor*/) const {}
};

template <class T, class Sink>
concept HasMemberVisitor =
    requires(T& model, Visitor<Sink>& visit) { model.visit_parameters(visit); };

template <class T, class Sink>
concept HasFreeVisitor =
    requires(T& model, Visitor<Sink>& visit) { visit_parameters(model, visit); };

template <class T, class Sink>
concept HasVisitor = HasMemberVisitor<T, Sink> || HasFreeVisitor<T, Sink>;

}  // namespace detail

/// A type that names its tensors: through a member `visit_parameters(visit)`, or a free function
/// `visit_parameters(model, visit)` that argument-dependent lookup finds.
template <class T>
concept Model = detail::HasVisitor<T, detail::IgnoreTensors>;

namespace detail {

template <class T>
concept Nullable = requires(T& pointer) {
  *pointer;
  static_cast<bool>(pointer);
};

// NOLINTBEGIN(misc-no-recursion): models nest.
// NOLINTBEGIN(cppcoreguidelines-missing-std-forward): arguments are named, never consumed.

/// The `visit` that a model is given. It reduces every form of call to the two forms a sink takes.
template <class Sink>
class Visitor {
 public:
  static constexpr int max_depth = 256;

  explicit Visitor(const Sink& sink) : sink_{&sink} {}

  /// Visits the tensors of a whole model.
  template <class M>
  void walk(M& model) {
    if constexpr (HasMemberVisitor<M, Sink>) {
      model.visit_parameters(*this);
    } else if constexpr (HasFreeVisitor<M, Sink>) {
      visit_parameters(model, *this);
    } else {
      static_assert(never<M>,
                    "ddp: this model has no visitor. Give it a member such as `void "
                    "visit_parameters(auto&& visit) { visit(\"w\", w, dw); }`, or write a free "
                    "function visit_parameters(model, visit). The model cannot be const.");
    }
  }

  /// Visits a value and a gradient that the model owns. Options and a mark come in either order.
  template <class Value, class Grad>
    requires(!Attribute<Grad>)
  void operator()(std::string_view name, Value&& value, Grad&& grad,
                  const ParameterOptions& options = {}) const {
    visit_storage<Value, Grad>(name, value, grad, options, nullptr);
  }

  template <class Value, class Grad>
    requires(!Attribute<Grad>)
  void operator()(std::string_view name, Value&& value, Grad&& grad, const Mark& mark,
                  const ParameterOptions& options = {}) const {
    visit_storage<Value, Grad>(name, value, grad, options, &partition_of(mark));
  }

  template <class Value, class Grad>
    requires(!Attribute<Grad>)
  void operator()(std::string_view name, Value&& value, Grad&& grad,
                  const ParameterOptions& options, const Mark& mark) const {
    visit_storage<Value, Grad>(name, value, grad, options, &partition_of(mark));
  }

  /// Does the same with two marks, one of which is `tied`.
  template <class Value, class Grad>
    requires(!Attribute<Grad>)
  void operator()(std::string_view name, Value&& value, Grad&& grad, const Mark& mark,
                  const Mark& other, const ParameterOptions& options = {}) const {
    const Partition both = partition_of(mark).combined_with(partition_of(other));
    visit_storage<Value, Grad>(name, value, grad, options, &both);
  }

  /// Visits a `Parameter` with two marks, one of which is `tied`.
  template <class Child>
  void operator()(std::string_view name, Child&& parameter, const Mark& mark, const Mark& other,
                  const ParameterOptions& options = {}) const {
    const Partition both = partition_of(mark).combined_with(partition_of(other));
    visit_with(name, parameter, options, &both);
  }

  /// Visits a `Parameter` with options, a mark, or both. A buffer may have a mark too.
  template <class Child>
  void operator()(std::string_view name, Child&& parameter, const ParameterOptions& options) const {
    visit_with(name, parameter, options, nullptr);
  }

  template <class Child>
  void operator()(std::string_view name, Child&& tensor, const Mark& mark) const {
    if constexpr (is_buffer<std::remove_cvref_t<Child>>) {
      auto marked = tensor;
      marked.mark = &partition_of(mark);
      (*sink_)(Name{prefix_, name}, marked);
    } else {
      visit_with(name, tensor, {}, &partition_of(mark));
    }
  }

  template <class Child>
  void operator()(std::string_view name, Child&& parameter, const Mark& mark,
                  const ParameterOptions& options) const {
    visit_with(name, parameter, options, &partition_of(mark));
  }

  template <class Child>
  void operator()(std::string_view name, Child&& parameter, const ParameterOptions& options,
                  const Mark& mark) const {
    visit_with(name, parameter, options, &partition_of(mark));
  }

  /// Visits a `Parameter`, a buffer, a sub-model, a pointer to one, or a range of any of these.
  template <class Child>
  void operator()(std::string_view name, Child&& child) const {
    visit_child(Name{prefix_, name}, child);
  }

 private:
  /// `Value` and `Grad` are as deduced for forwarding references.
  template <class Value, class Grad>
  void visit_storage(std::string_view name, Value& value, Grad& grad,
                     const ParameterOptions& options, const Partition* mark) const {
    if constexpr (!Describable<Value> || !Describable<Grad>) {
      static_assert(never<Value, Grad>,
                    "ddp: visit(name, value, grad) needs contiguous numbers, as in a std::vector, "
                    "std::array or std::span. For Eigen objects, include <ddp/eigen.hpp>.");
    } else if constexpr (!LastingStorage<Value> || !LastingStorage<Grad>) {
      static_assert(never<Value, Grad>,
                    "ddp: visit(name, value, grad) cannot take const or temporary storage. Pass "
                    "the model's own members, or views of them.");
    } else if constexpr (!std::same_as<StoredElement<Value>, StoredElement<Grad>>) {
      static_assert(never<Value, Grad>,
                    "ddp: visit(name, value, grad) needs a value and a gradient of one type.");
    } else {
      (*sink_)(Name{prefix_, name},
               VisitedParameter<StoredElement<Value>>{storage_of(value), storage_of(grad), options,
                                                      nullptr, nullptr, mark});
    }
  }

  template <class Child>
  void visit_with(std::string_view name, Child& parameter, const ParameterOptions& options,
                  const Partition* mark) const {
    if constexpr (is_parameter<Child>) {
      visit_parameter(Name{prefix_, name}, parameter, options, mark);
    } else {
      static_assert(never<Child>,
                    "ddp: options go with visit(name, parameter, options) or visit(name, value, "
                    "grad, options), and so do marks. Give them where a sub-model names its own "
                    "tensors.");
    }
  }

  template <class Child>
  void visit_child(const Name& name, Child& child) const {
    if constexpr (is_parameter<Child>) {
      visit_parameter(name, child, {}, nullptr);
    } else if constexpr (is_buffer<std::remove_const_t<Child>> || is_a<Child, VisitedParameter>) {
      (*sink_)(name, child);
    } else if constexpr (HasVisitor<Child, Sink>) {
      below(name).walk(child);
    } else if constexpr (std::ranges::range<Child> && !Describable<Child>) {
      std::int64_t index = 0;
      for (auto&& element : child) visit_child(Name{.parent = &name, .index = index++}, element);
    } else if constexpr (Nullable<Child> && !Describable<Child>) {
      if (child) visit_child(name, *child);
    } else {
      static_assert(never<Child>,
                    "ddp: visit(name, x) needs a ddp::Parameter, a ddp::buffer(...), a model with "
                    "a visitor, or a range of them. For plain storage, write visit(name, value, "
                    "grad).");
    }
  }

  template <class T>
  void visit_parameter(const Name& name, Parameter<T>& parameter, const ParameterOptions& options,
                       const Partition* mark) const {
    ParameterMemory& memory = ParameterAccess::memory(parameter);  // This opens no shard.
    (*sink_)(name, VisitedParameter<T>{{memory.value.as<T>().data(), parameter.shape()},
                                       {memory.grad.as<T>().data(), parameter.shape()},
                                       options,
                                       &memory,
                                       nullptr,
                                       mark});
  }

  [[nodiscard]] Visitor below(const Name& name) const {
    if (depth_ == max_depth) {
      throw_error("sub-models nest more than ", max_depth, " deep at '", name.text,
                  "'; does the model contain itself?");
    }
    Visitor child = *this;
    child.prefix_ = &name;
    ++child.depth_;
    return child;
  }

  const Sink* sink_;
  const Name* prefix_ = nullptr;
  int depth_ = 0;
};

// NOLINTEND(cppcoreguidelines-missing-std-forward)
// NOLINTEND(misc-no-recursion)

}  // namespace detail
}  // namespace ddp
