model: ByteDance-Seed/BAGEL-7B-MoT
revision: main
host: 127.0.0.2
http-port: 9000
grpc-port: 9001
metrics-port: 9002
openai-port: 9080
api-key: example
device: cpu
ar-device: cuda:0
dit-device:
- cuda:1
- cuda:2
dtype: float32
quantize: int8
ar-engine: trtllm
tensorrt-plans: /plans
self-check: false
async-scheduling: false
max-batch-tokens: 512
kv-cache-tokens: 4096
kv-store:
- shm
- mooncake
kv-store-bytes: 8GiB
span-cache-bytes: 1GB
max-requests: 8
max-image-requests: 4
timeout-ms: 1000
drain-timeout-s: 1.5
max-images: 2
max-image-bytes: 1MiB
max-image-pixels: 1000000
max-text-bytes: 4096
max-steps: 60
stages:
- coordinator
- ar
- dit
ar-url: null
dit-url:
- dit.example:8001
cluster-key: example
mooncake-master: master.example:50051
mooncake-host: front.example
mooncake-protocol: rdma
mooncake-devices: mlx5_0
