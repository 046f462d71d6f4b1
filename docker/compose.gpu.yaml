# Train on all of the host's GPUs, which needs the NVIDIA Container Toolkit:
#
#   DATASET=$PWD/dataset docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build
services:
  train:
    build:
      args: {VARIANT: gpu}
    shm_size: 1gb # NCCL's buffers.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
