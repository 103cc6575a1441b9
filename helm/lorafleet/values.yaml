# docs/kubernetes.md explains these, and says which changes build a second Ray cluster.

# What `lorafleet serve --config` reads: see docs/serving.md. Every pool needs a name. The chart
# sets what is inside the pods: ports, `host`, `cache_dir`, node labels, `tls` and Redis's address.
fleet:
  bases: []
  blob_store: ""  # s3://bucket/prefix or gs://bucket/prefix. Empty: the volume under `blobs`
  gateway: {}

image:
  repository: ""  # where you pushed the images from docker/
  version: ""  # tags are VERSION-cpu, VERSION-cuda and VERSION-hpu. Empty: the chart's appVersion
  digests: {}  # by hardware, such as {cpu: "sha256:..."}
  pullPolicy: IfNotPresent
  pullSecrets: []

# Names of your own Secrets. The first two are generated if empty, which needs a cluster to
# read: `helm template` and Argo CD are refused until you name both.
secrets:
  adminKey: ""  # with the key admin-key
  redisPassword: ""  # with the key redis-password, which must fit in a URL as it stands
  hubTokens: ""  # with a key for each base's `token_env`
  tls: ""  # of type kubernetes.io/tls, for the gateways' own ports

# Each entry takes resources, sharedMemory, nodeSelector, tolerations, affinity, annotations,
# priorityClassName and runtimeClassName. A pool's pod holds one replica, and asks for that
# replica's CPUs, devices, memory and disk by itself. `lorafleet plan` says if a model needs more.
# docs/kubernetes.md lists the default resources, which give way to those that you state.
pods:
  head: {resources: {}}
  gateway: {resources: {}}
  intake: {resources: {}}
  cpu: {}
  cuda:
    sharedMemory: 8Gi  # tensor-parallel ranks talk through it
    tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  hpu:
    sharedMemory: 8Gi
    tolerations: [{key: habana.ai/gaudi, operator: Exists, effect: NoSchedule}]
  pools: {}  # by a pool's name, laid over its hardware's entry

# For every Ray container, as in a pod's spec. The blob store's credentials go here.
env: []
envFrom: []
volumes: []
volumeMounts: []
serviceAccount:
  annotations: {}  # for workload identity

idlePodSeconds: 60  # a pod with no replica is removed after this long
suspend: false  # remove the Ray cluster, and keep the data
restorePod: false  # while suspended, run a pod in which to restore a backup

# Volumes that many nodes write to. The chart makes a claim of `size`, unless you name one.
blobs: {existingClaim: "", size: 100Gi, storageClass: ""}
modelCache: {existingClaim: "", size: "", storageClass: ""}  # with neither, each pod starts cold

redis:
  image: redis:7.4
  maxmemory: 1gb  # beyond it, changes are refused. Rewriting its file can take as much again
  size: 8Gi
  storageClass: ""
  resources: {}
  nodeSelector: {}
  tolerations: []
  external:  # with a host, the chart runs no Redis
    host: ""
    port: 6379
    username: ""
    tls: false
    caSecret: ""  # with the key ca.crt, if the system does not know the server's authority

service:
  type: ClusterIP
  annotations: {}
  grpcPort: 50051
  httpPort: 8080

# Each protocol with a host gets an Ingress. Most controllers need an annotation for gRPC.
ingress:
  className: ""
  http: {host: "", tlsSecret: "", annotations: {}}
  grpc: {host: "", tlsSecret: "", annotations: {}}

# Gateway API. Each protocol with a host gets a route.
routes:
  parentRefs: []
  httpHost: ""
  grpcHost: ""

networkPolicy:
  enabled: true
  clients: []  # peers that may reach the two public ports. Empty: anyone
  operatorNamespace: kuberay
  monitoringNamespace: monitoring
  egress: []  # rules beyond DNS, port 443, Redis and the traces' endpoint

monitoring:
  podMonitor: false
  alerts: false
  dashboard: false  # a ConfigMap for Grafana's sidecar
  labels: {}  # by which your Prometheus selects monitors and rules
  otlpEndpoint: ""  # for traces, such as http://collector.monitoring:4318

test:
  address: ""  # a public host:port with TLS, for `helm test` to call in place of the Service
