// A program that has used OpenMP before it forks its ranks. It would hang in its second region.
#include "ddp/world/launch.hpp"

namespace {

int count_threads() {
  int threads = 0;  // NOLINT(misc-const-correctness): the region writes it.
#pragma omp parallel num_threads(2) reduction(+ : threads)
  ++threads;
  return threads;
}

}  // namespace

int main() {
  if (count_threads() != 2) return 1;
  return ddp::launch(2, [](ddp::World& /*world*/) { return count_threads() == 2 ? 0 : 1; });
}
