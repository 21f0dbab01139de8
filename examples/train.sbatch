#!/bin/bash
# Train a job file under SLURM:  sbatch train.sbatch job.toml
# If the time runs out, submit it again, and training continues from the checkpoint that it saved.
#
# This script has not been run on a cluster. Add your site's partition and account, and adjust the resources.

#SBATCH --job-name=nbtrain
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=01:00:00
# Send SIGTERM five minutes before the time limit. nbtrain then saves a checkpoint and exits with 130.
#SBATCH --signal=B:TERM@300

set -euo pipefail

# Activate the environment that has nbtrain here, unless it is active when you call sbatch.

# The cache is in your home folder. If that is too small, move it to another disk that outlives the job,
# because it may hold checkpoints that have not reached the output folder yet.
# export NBTRAIN_CACHE=/path/to/a/large/disk

# exec puts nbtrain in the place of this shell, so that the signal reaches it.
exec nbtrain train "$@"
