# The weights and the optimizer state sharded across the GPUs, for a model too large for one:
#   accelerate launch --config_file examples/accelerate/fsdp2.yaml --num_processes 4 train.py DATA
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: "no"  # TinyGPT selects bf16 itself
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP  # wraps the block classes that the model names in _no_split_modules
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false  # TinyGPT itself loads the weights on rank 0 only
