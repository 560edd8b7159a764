# accelerate launch --config_file recipes/launch/multi_gpu.yaml --num_processes GPUS RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
