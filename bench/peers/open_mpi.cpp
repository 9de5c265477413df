// Open MPI's side of bench/compare: `open_mpi ELEMENTS...` prints the seconds of each all-reduce.
#include <sys/mman.h>

#include <cstddef>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include <mpi.h>

#include "bench/all_reduce_trials.hpp"
#include "bench/peers/pages.hpp"

namespace {

void all_reduce(std::span<float> data) {
  MPI_Allreduce(MPI_IN_PLACE, data.data(), static_cast<int>(data.size()), MPI_FLOAT, MPI_SUM,
                MPI_COMM_WORLD);
}

std::vector<double> max_over_ranks(std::vector<double> seconds) {
  MPI_Allreduce(MPI_IN_PLACE, seconds.data(), static_cast<int>(seconds.size()), MPI_DOUBLE, MPI_MAX,
                MPI_COMM_WORLD);
  return seconds;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (const char* elements : std::span{argv + 1, argv + argc}) {
    const double seconds = bench::time_all_reduce(
        bench::huge_array<float>(std::stoul(elements), MAP_PRIVATE),
        [] { MPI_Barrier(MPI_COMM_WORLD); }, all_reduce, max_over_ranks);
    if (rank == 0) std::cout << seconds << '\n';
  }
  return MPI_Finalize();
}
