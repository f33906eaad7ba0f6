# Two machines of eight GPUs. Run on each, with its own rank and the first one's address:
#   accelerate launch --config_file examples/accelerate/two_machines.yaml \
#       --machine_rank 0 --main_process_ip ADDRESS train.py DATA
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # TinyGPT selects bf16 itself
use_cpu: false
