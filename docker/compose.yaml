# Train, export, serve, and check the server against the run:
#
#   DATASET=$PWD/dataset docker compose -f docker/compose.yaml up --build
#
# DATASET  the absolute path of a directory that `mtlcc prepare` wrote; by default dataset/ in the checkout
# CONFIG   the absolute path of the training settings; by default train.toml beside this file
# WORK     the absolute path of a directory for run/ and models/crops/; by default the volume `work`
# RUN_AS   the user and group ids that own WORK, such as 1000:1000
name: mtlcc

x-security-options: &security-options
  user: ${RUN_AS:-10001:10001}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-mtlcc: &mtlcc
  <<: *security-options
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args: {VARIANT: cpu}

services:
  train:
    <<: *mtlcc
    command: [train, /input/dataset, --config, /input/train.toml, --out, /data/run]
    network_mode: none
    stop_grace_period: 2m # Time to finish a step and write a checkpoint.
    volumes:
      - ${WORK:-work}:/data
      - type: bind
        source: ${DATASET:-../dataset}
        target: /input/dataset
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${CONFIG:-./train.toml}
        target: /input/train.toml
        read_only: true
        bind: {create_host_path: false}

  export:
    <<: *mtlcc
    command: [export, /data/run, --out, /data/models/crops]
    network_mode: none
    volumes: ["${WORK:-work}:/data"]
    depends_on:
      train: {condition: service_completed_successfully}

  serve:
    <<: *security-options
    build:
      context: .
      dockerfile: Dockerfile.serving
      target: server
    environment: {MODEL_BASE_PATH: /data/models, MODEL_NAME: crops}
    volumes: ["${WORK:-work}:/data:ro"]
    # TF Serving has no authentication.
    ports: ["127.0.0.1:8500:8500", "127.0.0.1:8501:8501"]
    restart: unless-stopped
    depends_on:
      export: {condition: service_completed_successfully}

  check:
    <<: *mtlcc
    command: [check-server, /data/run, "http://serve:8501/v1/models/crops", --wait, "120"]
    volumes: ["${WORK:-work}:/data:ro"]
    depends_on: [serve]

volumes:
  work:
