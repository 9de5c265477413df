#pragma once

#include "ddp/policy/communicator/host_collectives.hpp"
#include "ddp/policy/communicator/mpi/library.hpp"
#include "ddp/policy/communicator/mpi/mpi_transport.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// Host memory over an MPI library, and so over the networks that it knows, such as InfiniBand. The
/// job must come from that library's `mpirun`, or from `srun`.
///
/// The first one starts MPI, on every rank of the job, and has it ended when the process exits. If
/// the program has started MPI itself, that is left to the program.
class Mpi : public detail::HostCollectives<detail::MpiTransport<>> {
 public:
  explicit Mpi(World& world) : HostCollectives{world, "Mpi"} {}

  /// Whether gradients travel during the backward pass, which needs `MPI_THREAD_MULTIPLE`. Without
  /// it, a trainer calls MPI only from the thread that calls the trainer.
  [[nodiscard]] bool may_overlap() const { return may_overlap_; }

 private:
  bool may_overlap_ = detail::MpiLibrary::allows_concurrent_calls();
};

}  // namespace ddp
