# docker compose -f compose.yaml -f compose.gpu.yaml up --build
#
# Runs the model on an NVIDIA GPU, and needs the NVIDIA Container Toolkit.
# THIS FILE HAS NOT RUN ON A GPU.

x-gpus: &gpus
  resources:
    reservations:
      devices:
        - driver: nvidia
          count: all
          capabilities: [gpu, compute, utility]

services:
  daemon:
    deploy: *gpus
    environment:
      TENSORLEND_GPU_MEMORY_LIMIT: 1GiB

  worker:
    deploy: *gpus
    build:
      args:
        ONNXRUNTIME: onnxruntime-gpu[cuda,cudnn]
    command: [python, worker.py, --device, "cuda:0"]
