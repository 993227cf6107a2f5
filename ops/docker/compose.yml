# A whole pool on one machine. docs/deployment.md says how to make the three files in secrets/.
x-tacl: &tacl
  image: tacl
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  secrets: [redis_password]
  volumes:
    - ./project:/etc/tacl:ro
    - models:/var/lib/tacl/models
  depends_on:
    redis: {condition: service_healthy}

services:
  redis:
    image: redis:7.4
    restart: unless-stopped
    user: redis
    # The settings come on standard input, so the password is in no list of processes.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        appendonly yes
        appendfsync always
        maxmemory-policy noeviction
        requirepass $$(cat /run/secrets/redis_password)
        END
    healthcheck:
      test: REDISCLI_AUTH=$$(cat /run/secrets/redis_password) redis-cli ping | grep -q PONG
      interval: 5s
    secrets: [redis_password]
    volumes: ["redis:/data"]

  scheduler:
    <<: *tacl
    command: [scheduler]
    ports: ["127.0.0.1:9465:9465"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9465/readyz')"]
      interval: 10s
      start_period: 1m

  watcher:
    <<: *tacl
    command: [watch]

  worker:
    <<: *tacl
    command: [worker]
    # Time for trainers to save.
    stop_grace_period: 60s
    shm_size: 2gb
    volumes:
      - ./project:/etc/tacl:ro
      - models:/var/lib/tacl/models
      - /var/lib/tacl/scratch
    # With `neighbours`, this lets a guaranteed trainer have the processor first:
    # ulimits: {nice: 20}
    # With NVIDIA's container toolkit, this adds a worker for each GPU:
    # deploy: {resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}}

  prometheus:
    image: prom/prometheus:v2.55.1
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [tacl_token]
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:11.6.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana_password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tacl.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    secrets: [grafana_password]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

secrets:
  redis_password: {file: ./secrets/redis_password}
  grafana_password: {file: ./secrets/grafana_password}
  # Prometheus's token for /metrics.
  tacl_token: {file: ./secrets/tacl_token}

volumes:
  redis:
  models:
  prometheus:
  grafana:
