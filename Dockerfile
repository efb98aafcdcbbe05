FROM rust:1.95-bookworm AS build
# librdkafka is compiled from source, against the system's OpenSSL and zlib.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libssl-dev make pkg-config zlib1g-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libssl3 zlib1g \
    && rm -rf /var/lib/apt/lists/*
# A new named volume takes its owner from the image's /data.
RUN groupadd --gid 10001 undrift \
    && useradd --uid 10001 --gid undrift --home-dir /data --no-create-home undrift \
    && install -d -o undrift -g undrift /data
COPY --from=build /src/target/release/undrift /usr/local/bin/undrift
COPY pipelines/ /pipelines/
USER 10001:10001
WORKDIR /data
ENTRYPOINT ["undrift"]
CMD ["--help"]
