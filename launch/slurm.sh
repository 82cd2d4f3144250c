#!/usr/bin/env bash
# Runs an audiolm command with one process for each GPU. From a checkout, after `make setup` and
# `.venv/bin/pip install '.[cuda]'`:
#
#   sbatch --nodes=2 --time=24:00:00 launch/slurm.sh train --gin_file=recipes/paper_coarse.gin ...
#
# Two minutes before its time is up the command gets SIGTERM and saves, and the job joins the queue again.
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
export AUDIOLM_MULTIHOST=1 JAX_PLATFORMS=cuda,cpu
audiolm=${AUDIOLM:-.venv/bin/audiolm}

# --wait ends the other processes a minute after the first, since they would wait for it for ever.
srun --wait=60 "$audiolm" check --platform=gpu --devices="$SLURM_NTASKS" || exit
for _ in 1 2 3; do
  srun --wait=60 "$audiolm" "$@"
  status=$?
  case $status in
  0 | 2) break ;;
  75) exec scontrol requeue "$SLURM_JOB_ID" ;;
  esac
done
exit "$status"
