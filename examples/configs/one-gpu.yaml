# An 8B model on this machine's 80 GB GPU:
#   lorafleet serve --config examples/configs/one-gpu.yaml
bases:
  - model: Qwen/Qwen3-8B
    pools:
      - name: gpu
        hardware: cuda
        max_rank: 64
        context_length: 16384
