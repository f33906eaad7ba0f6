#!/bin/bash
# sbatch examples/train.slurm DATA --minutes 600 --out runs/big
# The run saves on the SIGTERM that Slurm sends 120 s before the time limit. Submit the same line again to continue it.
#SBATCH --job-name=tinygpt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

# The launcher kills its workers this many seconds after SIGTERM. Its default of 30 could cut a save short.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=115

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export FIRST_NODE

# Single quotes, because each node must read its own SLURM_NODEID.
srun bash -c 'exec accelerate launch --multi_gpu --mixed_precision no \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$FIRST_NODE" --main_process_port 29500 \
    -m tinygpt train "$@"' tinygpt "$@"
