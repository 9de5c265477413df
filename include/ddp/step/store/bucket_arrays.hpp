#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/half.hpp"
#include "ddp/step/bucket_layout.hpp"

namespace ddp::detail {

/// Elements of one type in the device's memory.
struct Array {
  std::byte* data = nullptr;
  std::int64_t size = 0;
  DataType type{};

  [[nodiscard]] std::span<std::byte> bytes() const { return {data, type.size_of(size)}; }

  [[nodiscard]] Array part(std::int64_t offset, std::int64_t count) const {
    return {data + type.size_of(offset), count, type};
  }
  /// This and `own_part` require an array of a whole bucket.
  [[nodiscard]] Array part(const Slot& slot) const { return part(slot.offset, slot.size); }
  [[nodiscard]] Array own_part(const Bucket& bucket) const {
    return part(bucket.own_start, bucket.own_size);
  }
};

inline void clear(Backend& backend, const Array& array) {
  backend.zero(Segments::of(array.data, nullptr, array.size), array.type);
}

inline void transfer(Backend& backend, const Array& from, const Array& to,
                     Store how = Store::assign) {
  backend.move(Segments::of(to.data, from.data, to.size), to.type, from.type, how);
}

/// Returns the elements on the host. The device must have finished writing them.
inline std::vector<double> read_as_doubles(const Array& array, const MemorySpace& space) {
  std::vector<std::byte> bytes(array.bytes().size());
  MemorySpace{}.copy(array.bytes(), bytes.data(), space);
  std::vector<double> numbers(static_cast<std::size_t>(array.size));
  with_float_type(array.type, [&]<class T>(T /*zero*/) {
    for (std::size_t i = 0; double& x : numbers) x = static_cast<Wide<T>>(read_as<T>(bytes, i++));
  });
  if (array.type == data_type_of<Fixed>()) {
    for (std::size_t i = 0; double& x : numbers)
      x = static_cast<double>(read_as<Fixed>(bytes, i++));
  }
  return numbers;
}

/// One block of memory, with an array for each bucket.
class BucketArrays {
 public:
  BucketArrays() = default;

  /// `shape` gives a bucket's array its size and type.
  BucketArrays(const BucketLayout& layout, FunctionRef<Array(const Bucket&)> shape,
               FunctionRef<Memory(std::size_t)> allocate) {
    const auto room = [](const Array& array) {
      return round_up(array.type.size_of(array.size), Memory::alignment);
    };
    std::size_t total = 0;
    for (const Bucket& bucket : layout.buckets())
      total += room(arrays_.emplace_back(shape(bucket)));
    memory_ = allocate(total);
    std::byte* next = bytes().data();
    for (Array& array : arrays_) array.data = std::exchange(next, next + room(array));
  }

  [[nodiscard]] bool exists() const { return !arrays_.empty(); }
  [[nodiscard]] const Array& operator[](const Bucket& bucket) const {
    return arrays_[bucket.index];
  }
  [[nodiscard]] std::span<std::byte> bytes() const { return memory_.as<std::byte>(); }

  /// Returns `part` as memory that keeps the whole block alive.
  [[nodiscard]] Memory share(const Array& part) const { return memory_.share(part.bytes()); }

 private:
  Memory memory_;
  std::vector<Array> arrays_;
};

}  // namespace ddp::detail
