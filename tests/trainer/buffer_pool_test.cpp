// The memory that sharded buckets take turns in.
#include "ddp/step/store/buffer_pool.hpp"

#include <cstddef>
#include <utility>

#include <doctest/doctest.h>

namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20U;

TEST_CASE("a large bucket's block is not lent to small ones, and similar sizes share a block") {
  ddp::detail::BufferPool pool{{}};
  for (int pass = 0; pass < 3; ++pass) {
    pool.give_back(pool.take(200 * mebibyte));
    pool.give_back(pool.take(mebibyte));
    ddp::Memory layer = pool.take(25 * mebibyte);
    pool.give_back(pool.take(200 * mebibyte));
    pool.give_back(std::move(layer));
    CHECK(pool.bytes() == 225 * mebibyte);
  }
  pool.trim();
  CHECK(pool.bytes() == 0);
}

}  // namespace
