# accelerate launch --config_file recipes/launch/zero.yaml --num_processes GPUS RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2  # Or 1 or 3. The recipe's `train.zero_stage` overrides it.
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 2
