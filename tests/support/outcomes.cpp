// A case of each outcome, for main_test.sh.
#include <doctest/doctest.h>

namespace {

TEST_CASE("passes") { CHECK(true); }
TEST_CASE("skips") { MESSAGE("skipped: for the sake of the count"); }
TEST_CASE("fails") {
  MESSAGE("skipped in part");
  CHECK(false);
}

}  // namespace
