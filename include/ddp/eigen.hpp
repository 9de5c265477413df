/// Lets a visitor name Eigen's dense objects: matrices, arrays, maps, refs and contiguous blocks.
#pragma once

#include <type_traits>

#include <Eigen/Core>

#include "ddp/detail/data_type.hpp"
#include "ddp/half.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/model/storage.hpp"

namespace ddp::detail {

template <>
struct Counterpart<Eigen::bfloat16> : std::type_identity<bfloat16> {};
template <>
struct Counterpart<Eigen::half> : std::type_identity<float16> {};

// These are declared only for deduction. They also match classes that derive from Eigen's.
template <class Derived>
void as_dense(const Eigen::DenseBase<Derived>&);
template <class Derived>
void as_owner(const Eigen::PlainObjectBase<Derived>&);

template <class S>
concept EigenDense = requires(const S& object) { detail::as_dense(object); };

template <EigenDense S>
struct StorageTraits<S> {
  static constexpr bool is_view = !requires(const S& object) { detail::as_owner(object); };

  /// The object must give direct access to its elements, so an expression does not qualify.
  template <class Object>
    requires((Object::Flags & Eigen::DirectAccessBit) != 0 && Numeric<typename S::Scalar>)
  static auto describe(Object& object) {
    constexpr bool is_vector = S::IsVectorAtCompileTime;
    const bool has_inner_gaps = object.innerSize() > 1 && object.innerStride() != 1;
    const bool has_outer_gaps =
        object.outerSize() > 1 && object.outerStride() != object.innerSize();
    return Storage<std::remove_pointer_t<decltype(object.data())>>{
        .data = object.data(),
        .shape = is_vector ? Shape{object.size()} : Shape{object.rows(), object.cols()},
        .order = is_vector || S::IsRowMajor ? Order::row_major : Order::column_major,
        .is_dense = object.size() == 0 || !(has_inner_gaps || has_outer_gaps)};
  }
};

}  // namespace ddp::detail
