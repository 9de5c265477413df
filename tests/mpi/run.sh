#!/usr/bin/env bash
# run.sh MPIRUN mpi|huge CASES EXAMPLE. A process can start MPI once, so each suite is a job.
set -euo pipefail

mpirun=$1 cases=$PWD/$3 example=$PWD/$4
cd "$TEST_TMPDIR"
export HOME=$TEST_TMPDIR DDP_SECRET=sesame
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
# Open MPI names its files in /dev/shm by a process id, which two sandboxes may both have.
export OMPI_MCA_btl_vader_backing_directory=$TEST_TMPDIR OMPI_MCA_btl_sm_backing_directory=$TEST_TMPDIR

# suite NAME [RANKS]: under mpirun, if ranks are given. A suite without a case fails.
suite() {
  local output status=0
  output=$(${2:+"$mpirun" -n "$2"} "$cases" "--test-suite=$1" 2>&1) || status=$?
  echo "$output"
  ((status == 0)) && ! grep -qE 'test cases: +0 ' <<<"$output"
}

if [[ $2 == huge ]]; then
  suite huge 2
  exit
fi

suite "started by ddp" 3
suite "started for one thread" 3 | grep -F "started without MPI_THREAD_MULTIPLE"
suite "on a mesh" 4
suite "without mpirun"
suite surface 2
"$mpirun" -n 2 "$example"

# Both would hang: the survivors in MPI's call, and the rank that exits in MPI_Finalize.
mkdir out
output=$(suite "a rank fails" 3) || true
for rank in 0 1 2; do grep -E "rank $rank heard: rank 1 on host .* failed: no luck" <<<"$output"; done
! suite "a rank exits" 2
