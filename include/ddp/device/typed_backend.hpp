#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "ddp/detail/data_type.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

// NOLINTBEGIN(misc-redundant-expression): the two types are one in some precisions.

/// Completes a `CpuBackend` or a `CudaBackend` with the kernels of one precision, by turning the
/// types that a `Backend` is given as values back into static ones. A precision has at most two:
/// `Short`, and the `Long` that it is computed in. Only a `Fixed` wire gets the integer kernels.
template <class Device, class Value, class Wire>
class TypedBackend : public Device {
 public:
  using Device::Device;

  void zero(const Segments& segments, DataType type) override {
    is<Long>(type) ? Device::template run_zero<Long>(segments)
                   : Device::template run_zero<Short>(segments);
  }

  void move(const Segments& segments, DataType to, DataType from, Store how) override {
    if constexpr (is_fixed) {
      // The integers are added without sign, since one that stands for a NaN may wrap around.
      if (is<Fixed>(to)) return move_as<std::uint64_t, std::uint64_t>(segments, how);
    }
    if constexpr (Narrow<Value>) {
      if (how == Store::reconcile)
        return Device::template run_move<Long, Value, Store::reconcile>(segments);
    }
    is<Long>(from) ? move_from<Long>(segments, to, how) : move_from<Short>(segments, to, how);
  }

  void copy(const Segments& segments) override {
    Device::template run_move<std::uint8_t, std::uint8_t, Store::assign>(segments);
  }

  void stage(const Segments& segments, DataType type) override {
    constexpr StreamKind on = StreamKind::communication;
    is<Long>(type) ? Device::template run_move<Long, Long, Store::assign>(segments, on)
                   : Device::template run_move<Short, Short, Store::assign>(segments, on);
  }

  void fingerprint(const FingerprintJob& job, std::size_t element_bytes) override {
    if (element_bytes == 2) return Device::template run_fingerprint<std::uint16_t>(job);
    if (element_bytes == 4) return Device::template run_fingerprint<std::uint32_t>(job);
    Device::template run_fingerprint<std::uint64_t>(job);
  }

  void sum_squares(const Segments& segments, DataType type, double* sum, Store how) override {
    if constexpr (!is_fixed) {
      is<Wire>(type) ? Device::template run_sum_squares<Wire>(segments, sum, how)
                     : Device::template run_sum_squares<FloatWire<Value, Wire>>(segments, sum, how);
    }
  }

  void square_tiles(const Segments& segments, DataType type, double* tile_sums,
                    StreamKind on) override {
    if constexpr (!is_fixed) {
      is<Wire>(type)
          ? Device::template run_square_tiles<Wire>(segments, tile_sums, on)
          : Device::template run_square_tiles<FloatWire<Value, Wire>>(segments, tile_sums, on);
    }
  }

  void encode(const Segments& segments, DataType from, Store how,
              const Encoding& encoding) override {
    if constexpr (is_fixed) {
      is<Long>(from) ? encode_from<Long>(segments, how, encoding)
                     : encode_from<Short>(segments, how, encoding);
    }
  }

  void sum_squares_exactly(const Segments& segments, ExactSum* exact_sum) override {
    if constexpr (is_fixed) Device::run_sum_squares_exactly(segments, exact_sum);
  }

  void close(ExactSum* exact_sum, double* sum) override {
    if constexpr (is_fixed) Device::run_close(exact_sum, sum);
  }

  void decide(const double* sum_of_squares, double count, double max_norm,
              const CoefficientTable& coefficients) override {
    Device::template run_decide<Long>(
        sum_of_squares, {count, max_norm, std::numeric_limits<Long>::max()}, coefficients);
  }

 private:
  static constexpr bool is_fixed = std::same_as<Wire, Fixed>;
  using Long = Wide<Value>;
  using Short = std::conditional_t<Narrow<Value> || is_fixed, Value, Wire>;

  template <class T>
  static bool is(DataType type) {
    return type == data_type_of<T>();
  }

  template <class To, class From>
  void move_as(const Segments& segments, Store how) {
    how == Store::add ? Device::template run_move<To, From, Store::add>(segments)
                      : Device::template run_move<To, From, Store::assign>(segments);
  }

  template <class From>
  void move_from(const Segments& segments, DataType to, Store how) {
    if (how == Store::add || is<Long>(to)) return move_as<Long, From>(segments, how);
    Device::template run_move<Short, From, Store::assign>(segments);
  }

  template <class From>
  void encode_from(const Segments& segments, Store how, const Encoding& encoding) {
    how == Store::add ? Device::template run_encode<From, Store::add>(segments, encoding)
                      : Device::template run_encode<From, Store::assign>(segments, encoding);
  }
};

// NOLINTEND(misc-redundant-expression)

}  // namespace ddp::detail
