# An 8B model on a Ray cluster with eight Gaudi cards and vllm-gaudi. Every step costs slots times
# max_rank, used or not, so each pool has few slots and the ranks are kept apart.
#   lorafleet serve --config examples/configs/gaudi.yaml --ray-address auto
redis_url: redis://redis.example.internal:6379
blob_store: gs://example-bucket/lorafleet
gateway:
  host: 0.0.0.0
bases:
  - model: Qwen/Qwen3-8B
    pools:
      - name: rank-16
        hardware: hpu
        replicas: 6
        slots: 16
        max_rank: 16
        context_length: 8192
      - name: rank-64
        hardware: hpu
        replicas: 2
        slots: 4
        max_rank: 64
        context_length: 8192
