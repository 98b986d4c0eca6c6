# A gateway with its engine, Redis, Prometheus and Grafana. docs/deployment.md has the commands.
name: warmslot

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  gateway:
    <<: *service
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      WARMSLOT_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      WARMSLOT_API_KEY: ${ADMIN_KEY:?make one with openssl rand -hex 24}
      WARMSLOT_REDIS: redis://:${REDIS_PASSWORD:?make one with openssl rand -hex 24}@redis:6379
      WARMSLOT_CONFIG: /var/lib/warmslot/warmslot.toml # where `warmslot keys add` writes
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1}:8080:8080"]
    networks: [default, index]
    volumes: ["gateway:/var/lib/warmslot"]
    read_only: true
    tmpfs: [/tmp]
    stop_grace_period: 100s # 30 s for streams to end, and 60 s to save the cache
    depends_on: [redis]

  redis:
    <<: *service
    image: redis:7.4-alpine
    user: redis
    # Nothing is saved: the gateway fills an empty Redis again, except for stored responses.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?}"]
    networks: [index]
    read_only: true

  # It has no login and its metrics are for admins, so it publishes no port.
  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    secrets: [admin_key]

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?make one with openssl rand -hex 24}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/warmslot.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]

networks:
  index:
    internal: true

secrets:
  admin_key:
    environment: ADMIN_KEY

volumes:
  gateway:
  prometheus:
  grafana:
