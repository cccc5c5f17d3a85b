# BUILD_IMAGE has Rust and a C compiler, or else /usr/local/bin/covey already.
ARG BUILD_IMAGE=rust:1-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
COPY . /src
RUN test -x /usr/local/bin/covey || cargo install --locked --path /src/node --root /usr/local

FROM ${BASE_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /usr/local/bin/covey /usr/local/bin/
RUN mkdir /data && chown 7400:7400 /data
USER 7400:7400
ENV COVEY_DATA_DIR=/data HF_HOME=/data/hub
VOLUME /data
EXPOSE 7400 7470-7471/udp
ENTRYPOINT ["covey"]
CMD ["node", "join"]
