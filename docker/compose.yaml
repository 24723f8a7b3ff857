# docker compose -f docker/compose.yaml up --build demo    the demo model, on a CPU
# docker compose -f docker/compose.yaml up --build bagel   BAGEL-7B-MoT, on a GPU
name: triton-omni

x-server: &server
  # With an API key, 8000 and 8001 lead nowhere: Triton takes none, and stays on the container's loopback.
  ports:
    - 127.0.0.1:8000:8000
    - 127.0.0.1:8001:8001
    - 127.0.0.1:8002:8002
    - 127.0.0.1:8080:8080
  # Above --drain-timeout-s (60), with time to unload after it.
  stop_grace_period: 2m
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  demo:
    <<: *server
    image: triton-omni:cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile.cpu
    command: serve --openai-port=8080 -- --metrics-address=0.0.0.0
    environment: [TRITON_OMNI_API_KEY]
    shm_size: 1gb

  bagel:
    <<: *server
    profiles: [gpu] # starts only when named, as it uses the same ports
    image: triton-omni:gpu
    build:
      context: ..
      dockerfile: docker/Dockerfile.gpu
    # One string, so that the revision goes with the default model alone.
    command: >-
      serve
      --model=${MODEL:-ByteDance-Seed/BAGEL-7B-MoT --revision=5019f57d168e5816e8f3f701b17cc816bb7cf24b}
      --ar-engine=${AR_ENGINE:-auto}
      --openai-port=8080
      -- --metrics-address=0.0.0.0
    environment: [HF_TOKEN, TRITON_OMNI_API_KEY]
    shm_size: 16gb
    ulimits:
      memlock: -1
    volumes:
      - cache:/home/omni/.cache
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  cache:
    name: triton-omni-cache
