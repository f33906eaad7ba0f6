# Every GPU of one machine, each with a full replica of the model:
#   accelerate launch --config_file examples/accelerate/ddp.yaml --num_processes 4 train.py DATA
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"  # TinyGPT selects bf16 itself
use_cpu: false
