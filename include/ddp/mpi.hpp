/// Provides the `Mpi` communicator and all of `ddp.hpp`. It needs a library of MPI 3 or newer.
#pragma once

#include "ddp/ddp.hpp"  // IWYU pragma: export
#include "ddp/policy/communicator/host.hpp"
#include "ddp/transport/mpi/mpi_transport.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// A communicator for host memory that uses an MPI library, and so the networks that it knows, such
/// as InfiniBand. The job must be started by that library's `mpirun`, or by `srun`.
class Mpi : public detail::HostCollectives {
 public:
  /// Collective. Unless the program has initialized MPI itself, the first one does so on every rank
  /// of the job, and has it finalized when the process exits.
  explicit Mpi(World& world)
      : HostCollectives{world, "Mpi", detail::make_transport<detail::MpiTransport<>>} {}

  /// Returns whether gradients are reduced during the backward pass, which needs
  /// `MPI_THREAD_MULTIPLE`. Without it, a trainer calls MPI only from the thread that calls it.
  [[nodiscard]] bool may_overlap() const { return may_overlap_; }

 private:
  bool may_overlap_ = detail::MpiLibrary::allows_concurrent_calls();
};

}  // namespace ddp
