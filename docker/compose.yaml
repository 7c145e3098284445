# Start with docker/up, which generates the secrets. docs/deploy.md lists the settings that .env can hold.
name: paceline

x-service: &service
  image: paceline:0.1.0-cpu
  pull_policy: never # the api service builds it
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-node-environment: &node-environment
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run docker/up, which generates it}
  PACELINE_STORE: /srv/store

# For the API and the drivers. Workers reach neither the database nor MLflow.
x-study-environment: &study-environment
  <<: *node-environment
  PACELINE_STORAGE: postgresql://paceline@postgres:5432/paceline
  PGPASSWORD: &password ${POSTGRES_PASSWORD:?run docker/up, which generates it}
  PACELINE_DATA_DIR: /srv/store/data
  MLFLOW_TRACKING_URI: http://mlflow:5000

x-health: &health
  interval: 10s
  timeout: 5s
  retries: 6
  start_period: 2m

x-worker: &worker
  <<: *service
  environment: *node-environment
  volumes: ["store:/srv/store"]
  shm_size: 2gb
  depends_on:
    head: {condition: service_healthy}
  healthcheck:
    <<: *health
    test: [CMD, curl, -fsS, "http://127.0.0.1:52365/api/healthz"]

services:
  postgres:
    image: postgres:17.10-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: paceline
      POSTGRES_PASSWORD: *password
      MLFLOW_DB_PASSWORD: &mlflow-password ${MLFLOW_DB_PASSWORD:?run docker/up, which generates it}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ../k8s/base/mlflow.sql:/docker-entrypoint-initdb.d/mlflow.sql:ro
    healthcheck:
      <<: *health
      # Over TCP, which stays closed until the databases are made.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=paceline]

  mlflow:
    <<: *service
    command: mlflow server --host 0.0.0.0 --port 5000 --workers 1 --artifacts-destination /srv/mlflow
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://mlflow@postgres:5432/mlflow
      PGPASSWORD: *mlflow-password
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,127.0.0.1:${MLFLOW_PORT:-5000},localhost:${MLFLOW_PORT:-5000}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_ENABLE_AI_GATEWAY: "false"
    volumes: ["mlflow:/srv/mlflow"]
    ports: ["127.0.0.1:${MLFLOW_PORT:-5000}:5000"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, "http://127.0.0.1:5000/health"]

  head:
    <<: *service
    command: >-
      ray start --head --block --port 6379 --dashboard-host 0.0.0.0 --num-cpus 0 --num-gpus 0
      --object-store-memory 2000000000
    environment:
      <<: *study-environment
      RAY_ADDRESS: 127.0.0.1:6379
      PACELINE_DEVICE: ${PACELINE_DEVICE:-auto}
    volumes: ["store:/srv/store"]
    shm_size: 2gb
    ports: ["127.0.0.1:${RAY_DASHBOARD_PORT:-8265}:8265"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, --fail-early, "http://127.0.0.1:8265/api/gcs_healthz", "http://127.0.0.1:52365/api/healthz"]

  worker:
    <<: *worker
    command: ray start --block --address head:6379 --num-cpus ${WORKER_CPUS:-2} --num-gpus 0 --object-store-memory 2000000000
    deploy:
      replicas: ${WORKERS:-2}

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    image: paceline:0.1.0-cuda
    pull_policy: build
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
    command: ray start --block --address head:6379 --object-store-memory 2000000000
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  api:
    <<: *service
    pull_policy: build
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: paceline serve --host 0.0.0.0 --port 8000
    environment:
      <<: *study-environment
      RAY_ADDRESS: http://head:8265
      PACELINE_TOKEN: ${PACELINE_TOKEN:?run docker/up, which generates it}
      PACELINE_MLFLOW_URL: http://127.0.0.1:${MLFLOW_PORT:-5000}
    volumes: ["store:/srv/store"]
    ports: ["127.0.0.1:${API_PORT:-8000}:8000"]
    depends_on:
      postgres: {condition: service_healthy}
      head: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, "http://127.0.0.1:8000/healthz"]

volumes:
  postgres:
  mlflow:
  store:
