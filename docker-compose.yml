# A simulated fleet writes to Kafka, and undrift corrects its stream.
# Start with `docker compose up --build`; `docker compose down --volumes` also deletes the data.
name: undrift

x-undrift: &undrift
  build: .
  # As process 1, a command would ignore any signal that it has no handler for.
  init: true
  volumes:
    - data:/data

services:
  kafka:
    image: apache/kafka:4.4.0
    ports:
      - "127.0.0.1:9092:9092"
    # The checkpoints in /data hold offsets, so the topics must last as long as they do.
    volumes:
      - kafka:/var/lib/kafka/data
    environment:
      # Any setting here replaces the image's whole default file, so all of them are given.
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "true"
      KAFKA_NUM_PARTITIONS: 3
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 10s
      timeout: 20s
      retries: 6
      start_period: 60s

  simulate:
    <<: *undrift
    command: [simulate, --out, /data/fleet, --overwrite]

  train:
    <<: *undrift
    command: [train, --pipeline, /data/fleet/pipeline.toml]
    depends_on:
      simulate:
        condition: service_completed_successfully

  fleet:
    <<: *undrift
    command: [simulate, --to, "kafka://kafka:19092/telemetry", --rate, "500", --episodes, "1000"]
    depends_on:
      kafka:
        condition: service_healthy

  undrift:
    <<: *undrift
    command:
      - run
      - /pipelines/kafka.toml
      - --input
      - kafka://kafka:19092/telemetry
      - --to
      - kafka://kafka:19092/corrected
      - --set
      - output.alarms_to=kafka://kafka:19092/alarms
      - --model
      - /data/fleet/fleet.model
      - --out
      - /data/results
      - --listen
      - 0.0.0.0:9464
    ports:
      - "127.0.0.1:9464:9464"
    restart: on-failure
    # Time to write a last checkpoint.
    stop_grace_period: 60s
    depends_on:
      # Named here too, so that Kafka is stopped after undrift.
      kafka:
        condition: service_healthy
      train:
        condition: service_completed_successfully
      fleet:
        condition: service_started

volumes:
  data:
  kafka:
