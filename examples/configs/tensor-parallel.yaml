# A gated 70B model on a Ray cluster with eight 80 GB GPUs on a node. Small adapters get many cheap
# slots, and large ones a few dear ones. From one of the cluster's nodes:
#   LLAMA_TOKEN=... lorafleet serve --config examples/configs/tensor-parallel.yaml --ray-address auto
redis_url: redis://redis.example.internal:6379
blob_store: s3://example-bucket/lorafleet
blob_options:
  region: us-east-1
gateway:
  host: 0.0.0.0
bases:
  - model: meta-llama/Llama-3.3-70B-Instruct
    token_env: LLAMA_TOKEN
    pools:
      - name: rank-16
        hardware: cuda
        tensor_parallel: 4
        slots: 48
        max_rank: 16
        context_length: 32768
        disk_cache: 200GiB
      - name: rank-64
        hardware: cuda
        tensor_parallel: 4
        slots: 12
        max_rank: 64
        context_length: 32768
        disk_cache: 200GiB
