#!/bin/sh
#SBATCH --job-name=tacl-worker
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
# Lends an allocation to the pool. Its own arguments go to `tacl worker`:
#   sbatch --gpus=1 worker.sbatch --config /shared/tacl/tacl.toml --workers 0
# It also serves as the template of a [pools] table. See docs/pools.md.
set -eu
# In an array, one task's own id is that of the whole array.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
ends=$(SLURM_TIME_FORMAT=standard squeue --noheader --jobs "${job:-$SLURM_JOB_ID}" --format %e)
# A job with no time limit has a word in place of its end.
case $ends in [0-9]*) set -- --until "$ends" "$@" ;; esac
# The name keeps two jobs on one node apart.
exec tacl worker --name "slurm-$SLURM_JOB_ID" "$@"
