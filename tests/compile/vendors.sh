# shellcheck shell=bash
# Sets the arrays eigen_flags, mpi_flags and cuda_flags for a compiler_test, whose second argument
# it reads. The last two are empty if the machine lacks that library.

folder_of() { find "$TEST_SRCDIR" -path "$1" -printf %h -quit; }

eigen_flags=(-isystem "$PWD/${2%/Eigen/Core}") mpi_flags=() cuda_flags=()

if folder=$(folder_of '*ddp_mpi/include/mpi.h') && [[ -n $folder ]]; then
  mpi_flags=(-isystem "$folder" -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX)
else
  echo "skipped: the headers that need MPI"
fi

if folder=$(folder_of '*ddp_cuda/*/cuda_runtime_api.h') && [[ -n $folder ]]; then
  cuda_flags=(-isystem "$folder" -isystem "$(folder_of '*ddp_cuda/*/nccl.h')")
else
  echo "skipped: the headers that need CUDA"
fi
