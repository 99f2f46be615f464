# accelerate launch --config_file recipes/launch/ddp.yaml --num_processes GPUS SCRIPT
# batch_size is for each GPU. The papers have one GPU and float32, which is what reproduce.py --gpus gives each run.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 2
use_cpu: false
