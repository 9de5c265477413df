#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// Large enough to hide the cost of a system call, and small enough to stay in a core's cache.
inline constexpr std::int64_t chunk_bytes = std::int64_t{1} << 20U;

/// A safetensors file that is open for reading, and whose header is sound.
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
  /// Names the files that people most often take for safetensors.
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

/// One rank's way into a safetensors file that several write at once, each its own runs of bytes.
///
/// Linux's NFS client may widen a write to a whole page, and so send zeros in place of another
/// host's bytes. It does that beyond the size that it knows, or for a cached page of a file on
/// which it holds no lock on a range. So each writer first gives the file its full size, and takes
/// a lock.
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

  /// What has been written here, as a share in each tensor's checksum.
  [[nodiscard]] std::span<const Crc> crc_shares() const { return shares_; }

 private:
  /// One range is enough, and each further lock would make NFS flush the file.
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
