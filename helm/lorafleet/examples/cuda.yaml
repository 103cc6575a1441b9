# A gated 70B model, with four 80 GB GPUs for each replica, and adapters on S3. It starts on 12
# GPUs and grows to 20. one-node.yaml needs only eight.
#   kubectl create secret generic hub --from-literal LLAMA_TOKEN=...
image:
  repository: registry.example.com/lorafleet

fleet:
  blob_store: s3://example-bucket/lorafleet
  blob_options: {region: us-east-1}
  gateway: {min_replicas: 2, max_replicas: 6}
  bases:
    - model: meta-llama/Llama-3.3-70B-Instruct
      token_env: LLAMA_TOKEN
      pools:
        - name: rank-16
          hardware: cuda
          tensor_parallel: 4
          min_replicas: 2
          max_replicas: 4
          slots: 48
          max_rank: 16
          context_length: 32768
        - name: rank-64  # starts with a replica, and then sleeps
          hardware: cuda
          tensor_parallel: 4
          min_replicas: 0
          max_replicas: 1
          slots: 12
          max_rank: 64
          context_length: 32768

secrets:
  hubTokens: hub

pods:
  cuda:
    sharedMemory: 16Gi
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}

serviceAccount:
  annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/lorafleet"}

modelCache: {size: 500Gi, storageClass: efs}

ingress:
  className: alb
  http:
    host: api.example.com
    annotations:
      alb.ingress.kubernetes.io/target-type: ip
      alb.ingress.kubernetes.io/healthcheck-path: /readyz
      alb.ingress.kubernetes.io/listen-ports: '[{"HTTPS": 443}]'
  grpc:
    host: grpc.example.com
    annotations:
      alb.ingress.kubernetes.io/target-type: ip
      alb.ingress.kubernetes.io/backend-protocol-version: GRPC
      alb.ingress.kubernetes.io/listen-ports: '[{"HTTPS": 443}]'
