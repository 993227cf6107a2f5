#!/bin/sh
#SBATCH --job-name=tacl-worker
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
# Lends an allocation to the pool. Its own arguments go to `tacl worker`:
#   sbatch --gpus=1 worker.sbatch --config /shared/tacl/tacl.toml --workers 0
set -eu
ends=$(SLURM_TIME_FORMAT=standard squeue --noheader --jobs "$SLURM_JOB_ID" --format %e)
# The name keeps two jobs on one node apart.
exec tacl worker --name "slurm-$SLURM_JOB_ID" --until "$ends" "$@"
