# Run this from the repository's root: docker compose -f deploy/compose.yaml up
x-gpus: &gpus
  devices:
    - { driver: nvidia, count: all, capabilities: [gpu] }

services:
  memlease:
    image: memlease:0.2.0
    build: { context: .., dockerfile: deploy/Dockerfile }
    pull_policy: build
    command: [memlease, serve, --cpu-capacity=8GiB, --pinned-capacity=6GiB]
    user: "10001:10001"
    restart: unless-stopped
    stop_grace_period: 90s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits: { nofile: 524288, memlock: -1 }
    volumes: ["runtime:/run/memlease", "swap:/var/lib/memlease"]
    healthcheck: { test: [CMD, memlease, health], interval: 10s, timeout: 15s, start_period: 180s }
    deploy:
      resources:
        limits: { memory: 16g } # This covers the two capacities, plus 2 GiB for the daemon.
        reservations: *gpus

  # Replace this image with your own, which must have memlease installed.
  worker:
    image: memlease:0.2.0
    pull_policy: never
    command:
      - python
      - -c
      - import memlease as ml; print(bytes(ml.get_or_create("hello", lambda:b"world")))
    user: "10001:10001" # A worker needs the daemon's uid, unless the daemon runs with --group.
    environment: { MEMLEASE_ADDRESS: /run/memlease }
    volumes: ["runtime:/run/memlease"]
    depends_on: { memlease: { condition: service_healthy } }
    deploy:
      resources:
        reservations: *gpus

volumes:
  runtime:
  swap:
