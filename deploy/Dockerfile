# Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t normd .
# Both bases must be the same release of Debian or Ubuntu. One without nvcc gives a CPU-only image.
ARG BUILD_IMAGE=nvidia/cuda:13.0.0-devel-ubuntu24.04
ARG BASE_IMAGE=ubuntu:24.04

FROM ${BUILD_IMAGE} AS build
ARG NORMD_CUDA_ARCHS=release
WORKDIR /src
COPY . .
RUN ./run build -DNORMD_TESTS=OFF && ./run package

# The CUDA runtime is linked in, and the container runtime brings the driver.
FROM ${BASE_IMAGE}
RUN --mount=type=bind,from=build,source=/src/build/package,target=/package \
    apt-get update && \
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends /package/normd_*.deb && \
    rm -rf /var/lib/apt/lists/* /var/cache/apt/* /usr/lib/*/libnormd_*.a /usr/lib/libnormd_*.a
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
EXPOSE 50051 9464
# In the entry point, so that flags after the image's name add to these, or replace them.
ENTRYPOINT ["normd", "--listen", "0.0.0.0:50051", "--metrics-listen", "0.0.0.0:9464"]
