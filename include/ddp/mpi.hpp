/// `Mpi`, beside all of `ddp.hpp`. It needs a library of MPI 3 or newer.
#pragma once

// IWYU pragma: begin_exports
#include "ddp/ddp.hpp"
#include "ddp/policy/communicator/mpi.hpp"
// IWYU pragma: end_exports
