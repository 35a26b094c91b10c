# The full Rust image has what the bundled librdkafka and OpenSSL need: a C++ compiler, make and perl.
FROM rust:1.95-bookworm AS build
WORKDIR /build
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/build/target \
    cargo install --locked --profile dist --features bundled-openssl --path . --root out && mkdir out/data

# glibc and the CA certificates, with no shell and no package manager.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /build/out/bin/dlqd /usr/local/bin/dlqd
# A new volume takes its owner from this folder.
COPY --from=build --chown=65532:65532 /build/out/data /var/lib/dlqd
COPY LICENSE /usr/share/doc/dlqd/LICENSE
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENV DLQD_LISTEN=0.0.0.0:7857 DLQD_DATA_DIR=/var/lib/dlqd
VOLUME /var/lib/dlqd
EXPOSE 7857
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s CMD ["dlqd", "health"]
ENTRYPOINT ["dlqd"]
CMD ["run"]
