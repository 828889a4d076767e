# viptrace on busybox, for `kubectl debug node` or as the plugin's --image. See docs/install.md.
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends libpcap-dev
WORKDIR /source
COPY . .
# Naming the target keeps the flag from build scripts and macros, which cannot be static.
RUN target="$(uname -m)-unknown-linux-gnu" \
    && RUSTFLAGS=-Ctarget-feature=+crt-static \
       cargo build --locked --profile dist --package viptrace --target "$target" \
    && cp "target/$target/dist/viptrace" /viptrace

FROM busybox:1.37
COPY --from=build /viptrace /usr/local/bin/viptrace
CMD ["viptrace", "--help"]
