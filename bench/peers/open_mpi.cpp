// Open MPI's side of bench/compare: `open_mpi ELEMENTS` prints the seconds of an all-reduce.
#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include <mpi.h>

#include "bench/timing.hpp"

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  std::vector<float> data(std::stoul(argv[1]));
  const double median = bench::median_of_trials([&] {
    std::ranges::fill(data, 1.0F);
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = bench::seconds_of([&] {
      MPI_Allreduce(MPI_IN_PLACE, data.data(), static_cast<int>(data.size()), MPI_FLOAT, MPI_SUM,
                    MPI_COMM_WORLD);
    });
    if (data.front() != 2 || data.back() != 2) MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
  });
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (rank == 0) std::cout << median << '\n';
  return MPI_Finalize();
}
