# Nimble on NVIDIA GPUs: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --wait
# Replicas of a service get the same card, so each card has a service, and --scale is not the way to grow.

x-environment: &environment
  NIMBLE_MODEL: ${NIMBLE_MODEL:-nimble}
  NIMBLE_DEVICE: cuda

services:
  model-check: # it needs no card
    environment: *environment

  worker:
    image: &image nimble-worker:${RELEASE:-local}-gpu
    build: {target: gpu}
    environment: *environment
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  # Add --profile second-gpu. Copy this service for each further card.
  second-worker:
    extends: {file: docker-compose.yml, service: worker}
    profiles: [second-gpu]
    image: *image
    build: !reset null # `worker` builds it
    pull_policy: never
    environment: *environment
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  canary:
    image: nimble-worker:${CANARY_RELEASE:-${RELEASE:-local}}-gpu
    build: {target: gpu}
    environment:
      <<: *environment
      NIMBLE_MODEL: ${CANARY_MODEL:-${NIMBLE_MODEL:-nimble}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${CANARY_GPU:-1}"], capabilities: [gpu]}]
