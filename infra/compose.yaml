# MinIO and MLflow on one host, to try things on. `make image` builds the image that MLflow runs in.
services:
  s3:
    image: quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z
    entrypoint: [sh, -c, "mkdir -p /data/trimtab && exec minio server /data"]
    environment: {MINIO_ROOT_USER: development, MINIO_ROOT_PASSWORD: development}
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["s3:/data"]
  mlflow:
    image: trimtab:local
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --workers=1
      - --backend-store-uri=sqlite:////tmp/mlflow.db
      - --artifacts-destination=/tmp/artifacts
      - --allowed-hosts=127.0.0.1:5000,localhost:5000
    environment: {MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"}
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["mlflow:/tmp"]
volumes:
  s3:
  mlflow:
