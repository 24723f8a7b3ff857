# The split deployment on one host with three GPUs. docs/kubernetes.md describes it.
#   export TRITON_OMNI_CLUSTER_KEY=$(openssl rand -hex 16)
#   docker compose -f docker/compose.split.yaml up --build
name: triton-omni-split

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *service
  image: triton-omni:gpu
  environment:
    HF_TOKEN:
    TRITON_OMNI_API_KEY:
    TRITON_OMNI_CLUSTER_KEY: ${TRITON_OMNI_CLUSTER_KEY:?set it to a secret, such as from openssl rand -hex 16}
  depends_on:
    master:
      condition: service_healthy
  # Above --drain-timeout-s (60), with time to unload after it.
  stop_grace_period: 2m
  # For Triton's tensors only: the KV is in Mooncake.
  shm_size: 4gb
  ulimits:
    memlock: -1
  volumes:
    - cache:/home/omni/.cache

x-dit: &dit
  <<: *server
  pull_policy: never # the front builds the image
  # One string, so that the revision goes with the default model alone.
  command: >-
    serve
    --model=${MODEL:-ByteDance-Seed/BAGEL-7B-MoT --revision=5019f57d168e5816e8f3f701b17cc816bb7cf24b}
    --stages=dit
    --kv-store=mooncake
    --mooncake-master=master:50051
  # One name for them all: the front takes each of its addresses for a replica.
  networks:
    default:
      aliases: [dit]

services:
  master:
    <<: *service
    image: triton-omni:cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile.cpu
    command:
      - mooncake_master
      - --rpc_port=50051
      - --metrics_host=127.0.0.1
      - --put_start_discard_timeout_sec=30
      - --put_start_release_timeout_sec=90
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/50051"]
      interval: 5s
      timeout: 3s

  front:
    <<: *server
    build:
      context: ..
      dockerfile: docker/Dockerfile.gpu
    depends_on: # so that it is stopped first, and drains while its replicas still work
      master: { condition: service_healthy }
      dit-1: { condition: service_started }
      dit-2: { condition: service_started }
    command: >-
      serve
      --model=${MODEL:-ByteDance-Seed/BAGEL-7B-MoT --revision=5019f57d168e5816e8f3f701b17cc816bb7cf24b}
      --ar-engine=${AR_ENGINE:-auto}
      --dit-url=dit:8001
      --kv-store=mooncake
      --kv-store-bytes=16GiB
      --mooncake-master=master:50051
      --openai-port=8080
      -- --metrics-address=0.0.0.0
    # With an API key, 8000 and 8001 lead nowhere: Triton takes none, and stays on the container's loopback.
    # No inner port is published.
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
      - 127.0.0.1:8002:8002
      - 127.0.0.1:8080:8080
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["0"], capabilities: [gpu] }

  # A service each, as the replicas of one service would all get the same GPU.
  dit-1:
    <<: *dit
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["1"], capabilities: [gpu] }

  dit-2:
    <<: *dit
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["2"], capabilities: [gpu] }

volumes:
  cache:
    name: triton-omni-cache
