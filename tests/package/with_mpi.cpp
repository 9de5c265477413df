#include <mpi.h>

#include <ddp/version.hpp>

#if !(__has_include(<ddp/mpi.hpp>))
#error "a header is missing"
#endif

int main() {
  int major = 0;
  int minor = 0;
  MPI_Get_version(&major, &minor);
  return major == MPI_VERSION ? 0 : 1;
}
