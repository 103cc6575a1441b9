# A 32B model on one node with eight 80 GB GPUs, and adapters on S3. It starts on six of them, and
# grows into the other two under load. Each pod downloads the model to the node's disk.
#   kubectl create secret generic s3 --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
image:
  repository: registry.example.com/lorafleet

fleet:
  blob_store: s3://example-bucket/lorafleet
  blob_options: {region: us-east-1}
  gateway: {replicas: 2}
  bases:
    - model: Qwen/Qwen3-32B
      pools:
        - name: rank-16
          hardware: cuda
          tensor_parallel: 2
          min_replicas: 2
          max_replicas: 3
          max_rank: 16
        - name: rank-64
          hardware: cuda
          tensor_parallel: 2
          max_rank: 64

envFrom: [{secretRef: {name: s3}}]
