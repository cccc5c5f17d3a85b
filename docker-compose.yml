# Three unequal nodes that find each other by multicast and serve one small model:
#
#   docker compose up --build
#   curl localhost:7400/v1/models
#   docker compose exec large covey status
#
# integration/lab/run makes faults in such a cluster. See docs/failover.md.

x-node: &node
  build:
    context: .
    args:
      BUILD_IMAGE: ${BUILD_IMAGE:-rust:1-bookworm}
      BASE_IMAGE: ${BASE_IMAGE:-debian:bookworm-slim}
  # A node hands its work over before it stops.
  stop_grace_period: 35s

x-environment: &environment
  # Anyone can read this default, so the nodes' own ports stay inside the compose network.
  COVEY_SECRET: ${COVEY_SECRET:-c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0c0}
  COVEY_API: 0.0.0.0:7400
  COVEY_NO_AUTH: "true"

services:
  large:
    <<: *node
    command: node join --name large --memory 1500MiB --threads 2
    environment:
      <<: *environment
      COVEY_MODEL: ${COVEY_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    ports: ["127.0.0.1:${COVEY_PORT:-7400}:7400"]
    volumes: ["large:/data"]
  medium:
    <<: *node
    command: node join --name medium --memory 800MiB --threads 1
    environment: *environment
    volumes: ["medium:/data"]
  small:
    <<: *node
    command: node join --name small --memory 500MiB --threads 1
    environment: *environment
    volumes: ["small:/data"]

volumes:
  large:
  medium:
  small:
