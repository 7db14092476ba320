# Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t normd .
ARG BUILD_IMAGE=debian:12-slim
ARG BASE_IMAGE=debian:12-slim
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2.9.0

FROM ${MICROMAMBA_IMAGE} AS micromamba

# Debian's gRPC is old, so the compilers and the libraries come from conda-forge.
FROM ${BUILD_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates
COPY --from=micromamba /bin/micromamba /usr/bin/micromamba
COPY deploy/conda-packages.txt /
ARG CUDA_VERSION=12.8
RUN micromamba create -q -y -p /opt/tools -c conda-forge -f /conda-packages.txt \
    "cuda-version=${CUDA_VERSION}" "cuda-nvcc=${CUDA_VERSION}"
ARG NORMD_CUDA=ON
ARG NORMD_CUDA_ARCHS=release
COPY . /src
RUN /src/deploy/build_image.sh /opt/tools /opt/normd \
    -DNORMD_CUDA="${NORMD_CUDA}" -DNORMD_CUDA_ARCHS="${NORMD_CUDA_ARCHS}"

# The CUDA runtime is linked in, and the container runtime brings the driver.
FROM ${BASE_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /opt/normd /opt/normd
RUN ln -s /opt/normd/bin/* /usr/bin/ && ln -s /opt/normd/share/normd /usr/share/
# GKE mounts the driver in the first of these folders.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# This gRPC would read sockets on its EventEngine's threads, which must be woken for each call, and
# not on the thread that normd keeps awake.
ENV GRPC_EXPERIMENTS=-event_engine_listener,-event_engine_for_all_other_endpoints,-event_engine_client,-event_engine_dns,-event_engine_dns_non_client_channel,-pollset_alternative
USER 65532:65532
EXPOSE 50051 9464
# These are variables, because a flag, a file of settings and `docker run -e` each override one.
ENV NORMD_LISTEN=0.0.0.0:50051 NORMD_METRICS_LISTEN=0.0.0.0:9464
ENTRYPOINT ["normd"]
