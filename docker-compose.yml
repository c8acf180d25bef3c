# A whole fleet on one machine: docker compose up --wait. See docs/deployment.md.
name: nimble

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # unlike the default, it rotates

x-worker-environment: &worker-environment
  NIMBLE_MANAGEMENT_ADDR: paddler:8060
  NIMBLE_WATCH_QUESTIONS: ${NIMBLE_WATCH_QUESTIONS:-triage,moderation,sentiment}
  # Passed on from your shell or .env, where they are set.
  NIMBLE_MODEL:
  NIMBLE_PRECISION:
  NIMBLE_THREADS:
  NIMBLE_QUESTIONS:
  NIMBLE_ALLOW_MODEL:
  HF_TOKEN:
  HF_ENDPOINT:
  HF_HUB_OFFLINE:

x-worker: &worker
  <<: *service
  command: [agent]
  init: true
  read_only: true
  tmpfs: [/tmp]
  volumes: &worker-volumes
    - models:/models
    - ./catalogues:/catalogues:ro
    - ./agent_config:/etc/nimble:ro
  networks:
    default:
      aliases: [workers] # Prometheus scrapes every address of this name
  depends_on:
    paddler: {condition: service_healthy}
    model-check: {condition: service_completed_successfully}
  stop_grace_period: 40s # the drain takes up to 25
  healthcheck:
    # /ready, so that --wait ends when jobs can be answered. A first start downloads and builds the model.
    test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:8071/ready"]
    interval: 5s
    timeout: 5s
    start_period: 1h

services:
  paddler:
    <<: *service
    image: nimble-paddler:${PADDLER_VERSION:-4.0.0}
    platform: linux/amd64
    build:
      context: deploy/paddler
      args:
        PADDLER_VERSION: ${PADDLER_VERSION:-4.0.0}
        PADDLER_SHA256: ${PADDLER_SHA256:-}
    read_only: true
    volumes:
      - paddler:/var/lib/paddler
    # Paddler fails its jobs at the signal, then idles ten seconds on open sockets, which only lengthens the gap.
    stop_grace_period: 2s

  # A worker outlives a model that it cannot load, so without this `up --wait` would sit out its start_period.
  model-check:
    <<: *service
    restart: "no"
    image: nimble-model-check:${RELEASE:-local}
    build: {context: ., target: cpu}
    command: [pull, --dry-run]
    environment: *worker-environment
    init: true
    read_only: true
    tmpfs: [/tmp]
    volumes: *worker-volumes
    healthcheck: {disable: true}

  worker:
    <<: *worker
    image: nimble-worker:${RELEASE:-local}-cpu
    build: {context: ., target: cpu}
    environment: *worker-environment

  # One more worker, on a release or model that is on trial. See docs/operations.md.
  canary:
    <<: *worker
    profiles: [canary]
    image: nimble-worker:${CANARY_RELEASE:-${RELEASE:-local}}-cpu
    build: {context: ., target: cpu}
    environment:
      <<: *worker-environment
      NIMBLE_NAME: canary
      NIMBLE_MODEL: ${CANARY_MODEL:-${NIMBLE_MODEL:-}}

  gateway:
    <<: *service
    image: nimble-gateway:${RELEASE:-local}
    build: {context: ., target: cpu}
    # Only this machine reaches the port. If NIMBLE_API_KEY is set, the key is demanded all the same.
    command: [serve, --balancer, "paddler:8061", --allow-unauthenticated]
    init: true # a container's first process loses a SIGTERM that comes before it has set a handler
    environment:
      NIMBLE_OUTAGE_SECONDS: "60" # jobs wait out a restart of the balancer
      NIMBLE_API_KEY:
      NIMBLE_QUESTIONS:
    read_only: true
    tmpfs: [/tmp]
    volumes:
      - ./agent_config:/etc/nimble:ro
    ports: ["127.0.0.1:${GATEWAY_PORT:-8070}:8070"]
    networks:
      default:
        aliases: [gateways]
    # Services stop in the reverse order, so the gateway's last jobs still find a worker.
    depends_on: [worker]
    stop_grace_period: 320s # it finishes the jobs that it accepted, each within 300

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    networks: [default, dashboards]
    healthcheck:
      test: [CMD, env, -u, http_proxy, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      start_period: 5m

  grafana:
    <<: *service
    image: grafana/grafana:12.3.2
    environment:
      # Anyone on this machine may look, and nobody can log in.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    networks: [dashboards] # out of Paddler's reach
    depends_on: [prometheus]
    healthcheck:
      test: [CMD, env, -u, http_proxy, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      start_period: 5m

networks:
  dashboards:

volumes:
  models:
  paddler:
  prometheus:
