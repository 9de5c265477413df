// Open MPI's side of bench/compare: `open_mpi WORK ELEMENTS...` prints the seconds for each size.
// The work is `all_reduce` or `send`.
#include <sys/mman.h>

#include <cstddef>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include <mpi.h>

#include "bench/all_reduce_trials.hpp"
#include "bench/peers/pages.hpp"
#include "bench/send_trials.hpp"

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

double time_all_reduce(std::span<float> array) {
  return bench::time_all_reduce(
      array, [] { MPI_Barrier(MPI_COMM_WORLD); }, all_reduce, max_over_ranks);
}

double time_send(std::span<float> array, int rank) {
  const auto send = [&](std::span<float> data) {
    MPI_Send(data.data(), static_cast<int>(data.size()), MPI_FLOAT, 1 - rank, 0, MPI_COMM_WORLD);
  };
  const auto receive = [&](std::span<float> data) {
    MPI_Recv(data.data(), static_cast<int>(data.size()), MPI_FLOAT, 1 - rank, 0, MPI_COMM_WORLD,
             MPI_STATUS_IGNORE);
  };
  return bench::time_send(array, rank, send, receive);
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const bool sends = argc > 1 && std::string{argv[1]} == "send";
  for (int i = 2; i < argc; ++i) {
    const std::span<float> array = bench::huge_array<float>(std::stoul(argv[i]), MAP_PRIVATE);
    const double seconds = sends ? time_send(array, rank) : time_all_reduce(array);
    if (rank == 0) std::cout << seconds << '\n';
  }
  return MPI_Finalize();
}
