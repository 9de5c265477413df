/// Reads and writes safetensors files: a 64-bit length, that much JSON, and the tensors' bytes.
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

#include "ddp/checkpoint/entry.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/json.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

static_assert(std::endian::native == std::endian::little, "ddp: its files are little-endian");

/// The safetensors library has the same limit.
inline constexpr std::int64_t max_header_bytes = 100'000'000;
inline constexpr std::size_t max_stored_dimensions = 64;
inline constexpr std::string_view metadata_key = "__metadata__";

using Metadata = std::map<std::string, std::string>;

struct NamedType {
  std::string_view name;
  DataType type;
};

/// `U8` comes first, so that `BOOL` is read as bytes but is never written.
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

/// Returns the format's name for `type`, or an empty string if it has none.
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
  /// The offset counts from the end of the header.
  std::int64_t offset = 0;

  [[nodiscard]] std::string shape_as_json() const {
    std::string json = "[";
    for (const std::int64_t extent : shape) json += concat(json.size() > 1 ? ", " : "", extent);
    return json + "]";
  }

  [[nodiscard]] std::string describe_form() const { return concat(dtype, " ", shape_as_json()); }
};

/// Describes `entry` as a file stores it. A type that the format lacks, such as `long double`, is
/// stored as a further dimension of bytes.
inline StoredTensor as_stored(const Entry& entry) {
  const Shape shape = entry.whole_shape();
  StoredTensor tensor{entry.name,
                      std::string{dtype_of(entry.type)},
                      {shape.extents().begin(), shape.extents().end()},
                      shape.size() * entry.type.bytes};
  if (tensor.dtype.empty()) {
    tensor.dtype = "U8";
    tensor.shape.push_back(entry.type.bytes);
  }
  return tensor;
}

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

  /// Parses a header. A tensor whose type is not in `dtypes` is listed without a check of its size.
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

  /// Returns the tensor's index in `tensors()`.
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

  /// Returns the bytes before the data: the JSON's length, and the JSON padded to a multiple of 8.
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

/// A chunk is large enough to hide a system call's cost, and small enough to stay in cache.
inline constexpr std::int64_t chunk_bytes = std::int64_t{1} << 20U;

/// A safetensors file that is open for reading. The constructor validates its header.
class TensorFile {
 public:
  explicit TensorFile(const std::string& path) : file_{File::for_reading(path)} {
    std::uint64_t length = 0;
    constexpr std::int64_t length_bytes = sizeof length;
    if (file_.size() > length_bytes) file_.read(0, writable_bytes_of(length));
    if (length == 0 || length > max_header_bytes ||
        static_cast<std::int64_t>(length) > file_.size() - length_bytes) {
      refuse_other_formats();
      throw_error("cannot read ", Quoted{path},
                  ": it is cut short or is not a safetensors file: it has ", file_.size(),
                  " bytes, and claims a header of ", length, " (the limit is ", max_header_bytes,
                  ")");
    }
    data_start_ = length_bytes + static_cast<std::int64_t>(length);
    const std::string header = file_.read_text(0, data_start_);
    header_crc_ = crc32c(header);
    reading(path, [&] {
      table_ = TensorTable::parse(std::string_view{header}.substr(length_bytes));
      require_whole(file_.size() - data_start_);
    });
  }

  [[nodiscard]] const std::string& path() const { return file_.path(); }
  [[nodiscard]] const TensorTable& table() const { return table_; }
  [[nodiscard]] Crc header_crc() const { return header_crc_; }

  /// `offset` counts from the tensor's first byte.
  void read(const StoredTensor& tensor, std::int64_t offset, std::span<std::byte> bytes) const {
    file_.read(data_start_ + tensor.offset + offset, bytes);
  }

  /// Reads a tensor's bytes from `start` to `stop`, and returns their share in its checksum.
  [[nodiscard]] Crc crc_share_of(const StoredTensor& tensor, std::int64_t start, std::int64_t stop,
                                 std::vector<std::byte>& scratch) const {
    Crc share = 0;
    for (std::int64_t at = start; at < stop; at += chunk_bytes) {
      scratch.resize(static_cast<std::size_t>(std::min(chunk_bytes, stop - at)));
      read(tensor, at, scratch);
      share ^= crc_share(scratch, tensor.bytes - at - std::ssize(scratch));
    }
    return share;
  }

  /// Reads one of `parts` equal parts of the data, and returns its share in each tensor's checksum.
  [[nodiscard]] std::vector<Crc> crc_shares(int part, int parts) const {
    const std::int64_t part_bytes = table_.data_bytes() / parts + 1;
    std::vector<std::byte> scratch;
    std::vector<Crc> shares;
    for (const StoredTensor& tensor : table_.tensors()) {
      const std::int64_t start = part * part_bytes - tensor.offset;
      shares.push_back(crc_share_of(tensor, std::max<std::int64_t>(0, start),
                                    std::min(tensor.bytes, start + part_bytes), scratch));
    }
    return shares;
  }

 private:
  /// Throws a specific error for the formats that are most often mistaken for safetensors.
  void refuse_other_formats() const {
    const std::string start = file_.read_text(0, std::min<std::int64_t>(file_.size(), 64));
    reading(path(), [&] {
      if (start.starts_with("PK\3\4"))
        throw_error("it is a zip archive, as torch.save writes; convert it to safetensors");
      if (start.starts_with("version https://git-lfs"))
        throw_error("it is a Git LFS pointer; fetch the real file with git lfs pull");
    });
  }

  void require_whole(std::int64_t data_bytes) const {
    for (const StoredTensor& tensor : table_.tensors()) {
      if (tensor.offset <= data_bytes && tensor.offset + tensor.bytes > data_bytes)
        throw_error("it is cut short in ", Quoted{tensor.name});
    }
    if (data_bytes > table_.data_bytes())
      throw_error("it has ", data_bytes - table_.data_bytes(), " bytes after its last tensor");
  }

  File file_;
  TensorTable table_;
  std::int64_t data_start_ = 0;
  Crc header_crc_ = 0;
};

/// Writes one rank's byte ranges of a safetensors file that several ranks write at once.
///
/// Linux's NFS client may widen a write to a whole page, and so send zeros in place of another
/// host's bytes. It does that beyond the size that it knows, or for a cached page of a file on
/// which it holds no range lock. So each writer first sets the full size, and takes a lock.
class TensorFileWriter {
 public:
  /// `table` must outlive it.
  TensorFileWriter(File file, const TensorTable& table, bool writes_header)
      : file_{std::move(file)}, table_{&table}, shares_(table.tensors().size()) {
    const std::string header = table.header();
    data_start_ = std::ssize(header);
    file_.truncate(data_start_ + table.data_bytes());
    if (writes_header) write_at(0, std::as_bytes(std::span{header}));
  }

  /// `offset` counts from the first byte of the table's tensor number `index`.
  void write(std::size_t index, std::int64_t offset, std::span<const std::byte> run) {
    const StoredTensor& tensor = table_->tensors()[index];
    const std::int64_t start = data_start_ + tensor.offset + offset;
    shares_[index] ^= crc_share(run, tensor.bytes - offset - std::ssize(run));
    write_at(start, run);
    if (std::ssize(run) >= chunk_bytes / 4) file_.start_flush(start, std::ssize(run));
  }

  void sync() const { file_.sync(); }

  /// Returns the share of this writer's bytes in each tensor's checksum.
  [[nodiscard]] std::span<const Crc> crc_shares() const { return shares_; }

 private:
  /// Only the first range is locked, since each further lock would make NFS flush the file.
  void write_at(std::int64_t start, std::span<const std::byte> run) {
    if (!is_locked_ && !run.empty()) is_locked_ = file_.try_to_lock(start, std::ssize(run));
    file_.write(start, run);
  }

  File file_;
  bool is_locked_ = false;
  const TensorTable* table_;
  std::int64_t data_start_ = 0;
  std::vector<Crc> shares_;
};

}  // namespace ddp::detail
