#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/model/shape.hpp"

namespace ddp::detail {

/// Copies between an entry's slice, on any device and in any storage order, and the row-major bytes
/// on the host that a file holds. It works in chunks.
class RowMajorCopier {
 public:
  /// `offset` is the position of the chunk's first byte in the whole, row-major tensor.
  using ChunkFunction = FunctionRef<void(std::int64_t offset, std::span<std::byte> bytes)>;

  /// Passes the slice to `consume`, which must not write to the chunks.
  void copy_out(const Entry& entry, ChunkFunction consume) { move(entry, Direction::out, consume); }
  void copy_in(const Entry& entry, ChunkFunction produce) { move(entry, Direction::in, produce); }

  /// Writes the slice into the tensor that has number `index` in the file's table.
  void write(const Entry& entry, TensorFileWriter& file, std::size_t index) {
    copy_out(entry, [&](auto offset, auto chunk) { file.write(index, offset, chunk); });
  }

 private:
  enum class Direction : bool { out, in };

  /// A rectangle within a column-major matrix.
  struct Tile {
    std::byte* corner;
    std::int64_t row, rows, column, columns;
  };

  static std::span<std::byte> sized(std::vector<std::byte>& buffer, std::int64_t bytes) {
    buffer.resize(std::max(buffer.size(), static_cast<std::size_t>(bytes)));
    return std::span{buffer}.first(static_cast<std::size_t>(bytes));
  }

  /// A chunk of a split tensor's part is cut where it is not adjacent in the whole tensor.
  void move(const Entry& entry, Direction direction, ChunkFunction on_chunk) {
    const std::int64_t width = entry.type.bytes;
    move_part(entry, direction, [&](std::int64_t offset, std::span<std::byte> bytes) {
      entry.partition.for_each_run(
          entry.shape, Order::row_major, {offset / width, std::ssize(bytes) / width},
          [&](std::int64_t own, std::int64_t whole, std::int64_t count) {
            on_chunk(whole * width,
                     {bytes.data() + own * width - offset, entry.type.size_of(count)});
          });
    });
  }

  void move_part(const Entry& entry, Direction direction, ChunkFunction on_chunk) {
    const std::int64_t width = entry.type.bytes;
    const std::int64_t bytes = entry.slice.size * width;
    if (bytes == 0) return;
    if (entry.order != Order::row_major) {
      return on_host(entry.slice, 0, bytes, direction, [&](std::span<std::byte> host) {
        entry.order == Order::column_major ? move_columns(entry, host.data(), direction, on_chunk)
                                           : move_channels(entry, host.data(), direction, on_chunk);
      });
    }
    // Each copy to or from a GPU synchronizes with it, so those copies are larger.
    const std::int64_t stage =
        entry.slice.space.gpu() == MemorySpace::host ? bytes : 32 * chunk_bytes;
    for (std::int64_t staged = 0; staged < bytes; staged += stage) {
      on_host(entry.slice, staged, std::min(stage, bytes - staged), direction,
              [&](std::span<std::byte> host) {
                for (std::int64_t done = 0; done < std::ssize(host); done += chunk_bytes) {
                  const auto size =
                      static_cast<std::size_t>(std::min(chunk_bytes, std::ssize(host) - done));
                  on_chunk(entry.slice.start * width + staged + done, {host.data() + done, size});
                }
              });
    }
  }

  void on_host(const TensorSlice& slice, std::int64_t offset, std::int64_t bytes,
               Direction direction, FunctionRef<void(std::span<std::byte>)> use) {
    const std::span<std::byte> own{slice.data + offset, static_cast<std::size_t>(bytes)};
    if (slice.space.gpu() == MemorySpace::host) return use(own);
    const std::span<std::byte> copy = sized(staged_, bytes);
    if (direction == Direction::out) MemorySpace{}.copy(own, copy.data(), slice.space);
    use(copy);
    if (direction == Direction::in) slice.space.copy(copy, own.data(), MemorySpace{});
  }

  /// For each first index, the elements are a column-major matrix with a row for each channel.
  void move_channels(const Entry& entry, std::byte* data, Direction direction,
                     ChunkFunction on_chunk) {
    const std::int64_t width = entry.type.bytes;
    const std::int64_t each = entry.shape.size() / entry.shape[0];
    const std::int64_t stop = entry.slice.start + entry.slice.size;
    Entry matrix{.type = entry.type, .shape = {entry.shape[1], each / entry.shape[1]}};
    for (std::int64_t at = entry.slice.start; at < stop; at += matrix.slice.size) {
      const std::int64_t first = at - at % each;
      matrix.slice = {.start = at - first, .size = std::min(stop, first + each) - at};
      move_columns(matrix, data + (at - entry.slice.start) * width, direction,
                   [&](std::int64_t offset, std::span<std::byte> bytes) {
                     on_chunk(first * width + offset, bytes);
                   });
    }
  }

  /// A slice may start and end within a column. The rows at which it does so divide the matrix into
  /// three bands, and the slice is a rectangle within each band.
  void move_columns(const Entry& entry, std::byte* data, Direction direction,
                    ChunkFunction on_chunk) {
    const std::int64_t height = entry.shape[0];
    const std::int64_t width = entry.type.bytes;
    const std::int64_t start = entry.slice.start;
    const std::int64_t stop = start + entry.slice.size;
    const std::array<std::int64_t, 4> edges{0, std::min(start % height, stop % height),
                                            std::max(start % height, stop % height), height};
    for (std::size_t band = 0; band < 3; ++band) {
      const std::int64_t end = divide_up(stop - edges[band], height);
      for (std::int64_t column = divide_up(start - edges[band], height); column < end;
           column += chunk_bytes / width) {
        const std::int64_t columns = std::min(end - column, chunk_bytes / width);
        const std::int64_t rows = chunk_bytes / width / columns;
        for (std::int64_t row = edges[band]; row < edges[band + 1]; row += rows) {
          std::byte* corner = data + (column * height + row - start) * width;
          move_tile(entry, {corner, row, std::min(rows, edges[band + 1] - row), column, columns},
                    direction, on_chunk);
        }
      }
    }
  }

  void move_tile(const Entry& entry, const Tile& tile, Direction direction,
                 ChunkFunction on_chunk) {
    const std::int64_t width = entry.type.bytes;
    std::byte* transposed = sized(transposed_, tile.rows * tile.columns * width).data();
    if (direction == Direction::out) transpose(entry, tile, transposed, direction);
    const std::int64_t rows_at_once = tile.columns == entry.shape[1] ? tile.rows : 1;
    for (std::int64_t row = 0; row < tile.rows; row += rows_at_once) {
      on_chunk(((tile.row + row) * entry.shape[1] + tile.column) * width,
               {transposed + row * tile.columns * width,
                entry.type.size_of(rows_at_once * tile.columns)});
    }
    if (direction == Direction::in) transpose(entry, tile, transposed, direction);
  }

  static void transpose(const Entry& entry, const Tile& tile, std::byte* transposed,
                        Direction direction) {
    const std::int64_t height = entry.shape[0];
    const auto transpose_elements = [&](auto width) {
      for (std::int64_t column = 0; column < tile.columns; ++column) {
        for (std::int64_t row = 0; row < tile.rows; ++row) {
          std::byte* own = tile.corner + (column * height + row) * width;
          std::byte* other = transposed + (row * tile.columns + column) * width;
          direction == Direction::out ? std::memcpy(other, own, width)
                                      : std::memcpy(own, other, width);
        }
      }
    };
    // A width that is known when compiling makes each copy one instruction.
    entry.type.bytes == 4 ? transpose_elements(std::integral_constant<std::uint8_t, 4>{})
                          : transpose_elements(entry.type.bytes);
  }

  std::vector<std::byte> staged_;
  std::vector<std::byte> transposed_;
};

}  // namespace ddp::detail
