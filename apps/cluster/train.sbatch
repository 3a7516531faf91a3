#!/bin/bash
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

# Shortly before the time limit, Slurm signals this script, which has the ranks save and stop.
stopped=no
trap 'stopped=yes; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
srun widegrad train "$@" &
ranks=$!
wait "$ranks"
status=$?
[ "$stopped" = yes ] || exit "$status"
# The signal cut the first wait short.
wait "$ranks" && scontrol requeue "$SLURM_JOB_ID"
