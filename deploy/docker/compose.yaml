# ../make-credentials
# export DATA=/folder/with/faces OWNER=$(id -u):$(id -g)
# docker compose run --rm driver run faces --out results --scheduler tls://scheduler:8786
# docker compose down
name: distlbp

x-distlbp: &distlbp
  build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
  init: true
  user: ${OWNER:?set OWNER to your user and group ids, such as 1000:1000}
  volumes: ["${DATA:?set DATA to the folder for faces and results}:/data"]
  secrets: [{source: tls, target: /run/secrets/dask/tls.pem}]

services:
  scheduler:
    <<: *distlbp
    command: [dask, scheduler, --protocol=tls, --port=8786, "--dashboard-address=:8787"]
    ports: ["127.0.0.1:8787:8787"]
  worker:
    <<: *distlbp
    command:
      - dask
      - worker
      - tls://scheduler:8786
      - --nthreads=1
      - --memory-limit=2GB
      - --no-dashboard
      - --dashboard-address=127.0.0.1:0
    depends_on: [scheduler]
    deploy: {replicas: "${WORKERS:-4}"}
  driver:
    <<: *distlbp
    entrypoint: [distlbp]
    depends_on: [worker]
    profiles: [driver]

secrets:
  tls: {file: ./tls.pem}
