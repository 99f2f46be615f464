#!/usr/bin/env bash
# sbatch --nodes 4 --gpus-per-node 8 recipes/launch/nodes.sbatch recipes/launch/ddp.yaml SCRIPT [ARGUMENTS]
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail
config=$1
shift
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# A node's rank is known only once its task runs, hence the inner shell.
srun bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "$config" \
    --num_machines "$SLURM_NNODES" \
    --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$first" \
    --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
    "$@"
