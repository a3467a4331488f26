#!/bin/bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -e

export COMPILE_ONCE_AUTO=1 COMPILE_ONCE_ARCHIVE="$HOME/kernel-archive"
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun compile-once doctor
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
    --rdzv-backend c10d --rdzv-endpoint "$head:29400" --rdzv-id "$SLURM_JOB_ID" \
    train.py
