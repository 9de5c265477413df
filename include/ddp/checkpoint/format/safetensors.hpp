/// The safetensors format: a 64-bit length, that much JSON, and then the tensors' bytes.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/json.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

static_assert(std::endian::native == std::endian::little, "ddp: its files are little-endian");

/// The limit of the format's own library.
inline constexpr std::int64_t max_header_bytes = 100'000'000;
inline constexpr std::size_t max_stored_dimensions = 64;
inline constexpr std::string_view metadata_key = "__metadata__";

using Metadata = std::map<std::string, std::string>;

struct NamedType {
  std::string_view name;
  DataType type;
};

/// `U8` comes before `BOOL`, which is read as it but never written.
inline constexpr std::array<NamedType, 13> dtypes{{
    {"F64", data_type_of<double>()},
    {"F32", data_type_of<float>()},
    {"F16", data_type_of<float16>()},
    {"BF16", data_type_of<bfloat16>()},
    {"I64", data_type_of<std::int64_t>()},
    {"I32", data_type_of<std::int32_t>()},
    {"I16", data_type_of<std::int16_t>()},
    {"I8", data_type_of<std::int8_t>()},
    {"U64", data_type_of<std::uint64_t>()},
    {"U32", data_type_of<std::uint32_t>()},
    {"U16", data_type_of<std::uint16_t>()},
    {"U8", data_type_of<std::uint8_t>()},
    {"BOOL", data_type_of<bool>()},
}};

inline std::optional<DataType> type_named(std::string_view dtype) {
  for (const NamedType& known : dtypes) {
    if (known.name == dtype) return known.type;
  }
  return std::nullopt;
}

/// Empty if the format has none.
inline std::string_view dtype_of(DataType type) {
  for (const NamedType& known : dtypes) {
    if (known.type == type) return known.name;
  }
  return {};
}

/// A row-major tensor in a file.
struct StoredTensor {
  std::string name;
  std::string dtype{};
  std::vector<std::int64_t> shape{};
  std::int64_t bytes = 0;
  /// From the end of the header.
  std::int64_t offset = 0;

  [[nodiscard]] std::string shape_as_json() const {
    std::string json = "[";
    for (const std::int64_t extent : shape) json += concat(json.size() > 1 ? ", " : "", extent);
    return json + "]";
  }

  [[nodiscard]] std::string describe_form() const { return concat(dtype, " ", shape_as_json()); }
};

/// The table of contents of a file. Its tensors are in the order of their names, and together cover
/// the file's data exactly.
class TensorTable {
 public:
  TensorTable() = default;

  /// Lays out a new file. Wider elements go first, which aligns every tensor.
  static TensorTable arrange(std::vector<StoredTensor> tensors, Metadata metadata) {
    TensorTable table{std::move(tensors), std::move(metadata)};
    std::int64_t end = 0;
    for (const int width : {8, 4, 2, 1}) {
      for (StoredTensor& tensor : table.tensors_) {
        if (type_named(tensor.dtype).value_or(DataType{}).bytes == width)
          tensor.offset = std::exchange(end, end + tensor.bytes);
      }
    }
    return table;
  }

  /// A tensor of a type that is not in `dtypes` is listed, but its size is taken on trust.
  static TensorTable parse(std::string_view json) {
    std::vector<StoredTensor> tensors;
    Metadata metadata;
    JsonReader reader{json};
    reader.object([&](const std::string& key) {
      if (key != metadata_key) return tensors.push_back(parse_tensor(key, reader));
      if (!reader.accept_null())
        reader.object([&](const std::string& name) { metadata[name] = reader.string(); });
    });
    reader.expect_end();
    TensorTable table{std::move(tensors), std::move(metadata)};
    table.require_no_gaps();
    return table;
  }

  [[nodiscard]] std::span<const StoredTensor> tensors() const { return tensors_; }
  [[nodiscard]] const Metadata& metadata() const { return metadata_; }

  /// A tensor's place in `tensors()`.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const {
    const auto found = std::lower_bound(
        tensors_.begin(), tensors_.end(), name,
        [](const StoredTensor& tensor, std::string_view key) { return tensor.name < key; });
    if (found == tensors_.end() || found->name != name) return std::nullopt;
    return static_cast<std::size_t>(found - tensors_.begin());
  }

  [[nodiscard]] std::int64_t data_bytes() const {
    std::int64_t bytes = 0;
    for (const StoredTensor& tensor : tensors_) bytes += tensor.bytes;
    return bytes;
  }

  [[nodiscard]] std::string json() const {
    std::string json = concat("{", JsonString{metadata_key}, ":{");
    for (const auto& [key, value] : metadata_)
      json += concat(json.back() == '{' ? "" : ",", JsonString{key}, ":", JsonString{value});
    json += '}';
    for (const StoredTensor& tensor : tensors_) {
      json += concat(",", JsonString{tensor.name}, R"(:{"dtype":)", JsonString{tensor.dtype},
                     R"(,"shape":)", tensor.shape_as_json(), R"(,"data_offsets":[)", tensor.offset,
                     ",", tensor.offset + tensor.bytes, "]}");
    }
    return json + '}';
  }

  /// All that precedes the data: the length of the JSON, and the JSON, padded to a multiple of 8
  /// bytes.
  [[nodiscard]] std::string header() const {
    std::string header = std::string(sizeof(std::uint64_t), '\0') + json();
    header.append((8 - header.size() % 8) % 8, ' ');
    const std::uint64_t length = header.size() - sizeof length;
    if (length > max_header_bytes) {
      throw_error("the names of ", tensors_.size(), " tensors make a header of ", length,
                  " bytes, and the limit is ", max_header_bytes);
    }
    copy_bytes(bytes_of(length), header.data());
    return header;
  }

 private:
  TensorTable(std::vector<StoredTensor> tensors, Metadata metadata)
      : tensors_{std::move(tensors)}, metadata_{std::move(metadata)} {
    std::sort(tensors_.begin(), tensors_.end(),
              [](const StoredTensor& a, const StoredTensor& b) { return a.name < b.name; });
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      const std::string& name = tensors_[i].name;
      if (name == metadata_key) throw_error("a tensor cannot be called ", Quoted{name});
      if (i > 0 && name == tensors_[i - 1].name)
        throw_error("two tensors are called ", Quoted{name});
    }
  }

  static StoredTensor parse_tensor(const std::string& name, JsonReader& reader) {
    const auto numbers = [&] {
      std::vector<std::int64_t> all;
      reader.array([&] {
        if (all.size() == max_stored_dimensions)
          throw_error(Quoted{name}, " has a list of over ", max_stored_dimensions, " numbers");
        all.push_back(reader.natural());
      });
      return all;
    };
    std::string dtype;
    std::optional<std::vector<std::int64_t>> shape;
    std::vector<std::int64_t> range;
    reader.object([&](const std::string& key) {
      if (key == "dtype") {
        dtype = reader.string();
      } else if (key == "shape") {
        shape = numbers();
      } else if (key == "data_offsets") {
        range = numbers();
      } else {
        reader.skip();
      }
    });
    if (!is_type_name(dtype) || !shape || range.size() != 2 || range[0] > range[1]) {
      throw_error(Quoted{name}, " needs a dtype, a shape, and two data_offsets in order");
    }
    StoredTensor tensor{name, std::move(dtype), std::move(*shape), range[1] - range[0], range[0]};
    require_fitting_size(tensor);
    return tensor;
  }

  static bool is_type_name(std::string_view dtype) {
    return !dtype.empty() && dtype.size() <= 32 &&
           dtype.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_") ==
               std::string_view::npos;
  }

  static void require_fitting_size(const StoredTensor& tensor) {
    const std::optional<DataType> type = type_named(tensor.dtype);
    if (!type) return;
    std::int64_t bytes = type->bytes;
    bool overflows = false;
    for (const std::int64_t extent : tensor.shape)
      overflows |= __builtin_mul_overflow(bytes, extent, &bytes);
    if (overflows || bytes != tensor.bytes) {
      throw_error(Quoted{tensor.name}, " is ", tensor.describe_form(), ", but has ", tensor.bytes,
                  " bytes");
    }
  }

  void require_no_gaps() const {
    std::vector<const StoredTensor*> by_offset;
    by_offset.reserve(tensors_.size());
    for (const StoredTensor& tensor : tensors_) by_offset.push_back(&tensor);
    std::sort(by_offset.begin(), by_offset.end(), [](const StoredTensor* a, const StoredTensor* b) {
      return std::pair{a->offset, a->bytes} < std::pair{b->offset, b->bytes};
    });
    std::int64_t end = 0;
    for (const StoredTensor* tensor : by_offset) {
      if (tensor->offset != end)
        throw_error(Quoted{tensor->name}, " starts at byte ", tensor->offset,
                    " of the data, and not at ", end);
      end += tensor->bytes;
    }
  }

  std::vector<StoredTensor> tensors_;
  Metadata metadata_;
};

}  // namespace ddp::detail
