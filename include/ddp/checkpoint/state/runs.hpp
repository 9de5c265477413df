#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

#include "ddp/checkpoint/format/tensor_file.hpp"
#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/model/shape.hpp"

namespace ddp::detail {

/// Moves an entry's piece between its memory, on any device and in any order, and runs of
/// row-major bytes on the host, which is what a file holds.
class RunMover {
 public:
  /// `offset` is the run's first byte in the row-major tensor.
  using Run = FunctionRef<void(std::int64_t offset, std::span<std::byte> bytes)>;

  /// `consume` must not write to the runs.
  void take_from(const Entry& entry, Run consume) { move(entry, Direction::out, consume); }
  void put_into(const Entry& entry, Run produce) { move(entry, Direction::in, produce); }

 private:
  enum class Direction : bool { out, in };

  /// Some rows of some columns of a column-major matrix.
  struct Tile {
    std::byte* corner;
    std::int64_t row, rows, column, columns;
  };

  static std::span<std::byte> sized(std::vector<std::byte>& buffer, std::int64_t bytes) {
    buffer.resize(std::max(buffer.size(), static_cast<std::size_t>(bytes)));
    return std::span{buffer}.first(static_cast<std::size_t>(bytes));
  }

  void move(const Entry& entry, Direction direction, Run run) {
    const std::int64_t width = entry.type.bytes;
    const std::int64_t bytes = entry.piece.size * width;
    if (bytes == 0) return;
    if (entry.order != Order::row_major) {
      return on_host(entry.piece, 0, bytes, direction, [&](std::span<std::byte> host) {
        entry.order == Order::column_major ? move_columns(entry, host.data(), direction, run)
                                           : move_channels(entry, host.data(), direction, run);
      });
    }
    // Each copy to or from a GPU waits for it, so those are larger.
    const std::int64_t stage =
        entry.piece.space.gpu() == MemorySpace::host ? bytes : 32 * chunk_bytes;
    for (std::int64_t staged = 0; staged < bytes; staged += stage) {
      on_host(entry.piece, staged, std::min(stage, bytes - staged), direction,
              [&](std::span<std::byte> host) {
                for (std::int64_t done = 0; done < std::ssize(host); done += chunk_bytes) {
                  const auto size =
                      static_cast<std::size_t>(std::min(chunk_bytes, std::ssize(host) - done));
                  run(entry.piece.start * width + staged + done, {host.data() + done, size});
                }
              });
    }
  }

  void on_host(const Piece& piece, std::int64_t offset, std::int64_t bytes, Direction direction,
               FunctionRef<void(std::span<std::byte>)> use) {
    const std::span<std::byte> own{piece.data + offset, static_cast<std::size_t>(bytes)};
    if (piece.space.gpu() == MemorySpace::host) return use(own);
    const std::span<std::byte> copy = sized(staged_, bytes);
    if (direction == Direction::out) MemorySpace{}.copy(own, copy.data(), piece.space);
    use(copy);
    if (direction == Direction::in) piece.space.copy(copy, own.data(), MemorySpace{});
  }

  /// For each first index, the elements are a column-major matrix with a row for each channel.
  void move_channels(const Entry& entry, std::byte* data, Direction direction, Run run) {
    const std::int64_t width = entry.type.bytes;
    const std::int64_t each = entry.shape.size() / entry.shape[0];
    const std::int64_t stop = entry.piece.start + entry.piece.size;
    Entry matrix{.type = entry.type, .shape = {entry.shape[1], each / entry.shape[1]}};
    for (std::int64_t at = entry.piece.start; at < stop; at += matrix.piece.size) {
      const std::int64_t first = at - at % each;
      matrix.piece = {.start = at - first, .size = std::min(stop, first + each) - at};
      move_columns(matrix, data + (at - entry.piece.start) * width, direction,
                   [&](std::int64_t offset, std::span<std::byte> bytes) {
                     run(first * width + offset, bytes);
                   });
    }
  }

  /// A piece may start and end within a column. The rows at which it does part the matrix into
  /// three bands, in each of which the piece is a rectangle.
  void move_columns(const Entry& entry, std::byte* data, Direction direction, Run run) {
    const std::int64_t height = entry.shape[0];
    const std::int64_t width = entry.type.bytes;
    const std::int64_t start = entry.piece.start;
    const std::int64_t stop = start + entry.piece.size;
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
                    direction, run);
        }
      }
    }
  }

  void move_tile(const Entry& entry, const Tile& tile, Direction direction, Run run) {
    const std::int64_t width = entry.type.bytes;
    std::byte* turned = sized(turned_, tile.rows * tile.columns * width).data();
    if (direction == Direction::out) turn(entry, tile, turned, direction);
    const std::int64_t rows_at_once = tile.columns == entry.shape[1] ? tile.rows : 1;
    for (std::int64_t row = 0; row < tile.rows; row += rows_at_once) {
      run(((tile.row + row) * entry.shape[1] + tile.column) * width,
          {turned + row * tile.columns * width, entry.type.size_of(rows_at_once * tile.columns)});
    }
    if (direction == Direction::in) turn(entry, tile, turned, direction);
  }

  static void turn(const Entry& entry, const Tile& tile, std::byte* turned, Direction direction) {
    const std::int64_t height = entry.shape[0];
    const auto turn_elements_of = [&](auto width) {
      for (std::int64_t column = 0; column < tile.columns; ++column) {
        for (std::int64_t row = 0; row < tile.rows; ++row) {
          std::byte* own = tile.corner + (column * height + row) * width;
          std::byte* other = turned + (row * tile.columns + column) * width;
          direction == Direction::out ? std::memcpy(other, own, width)
                                      : std::memcpy(own, other, width);
        }
      }
    };
    // A width that is known when compiling makes each copy one instruction.
    entry.type.bytes == 4 ? turn_elements_of(std::integral_constant<std::uint8_t, 4>{})
                          : turn_elements_of(entry.type.bytes);
  }

  std::vector<std::byte> staged_;
  std::vector<std::byte> turned_;
};

}  // namespace ddp::detail
