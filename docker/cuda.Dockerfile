# For pools on NVIDIA GPUs, whose driver must support CUDA 13.
#   docker build -f docker/cuda.Dockerfile -t REPOSITORY:0.1.0-cuda .
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Triton and FlashInfer compile kernels as they run, with this image's compilers and these headers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 python3-dev \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH

RUN --mount=from=ghcr.io/astral-sh/uv:0.13.15,source=/uv,target=/bin/uv \
    --mount=target=/source \
    cd /source && export UV_NO_CACHE=1 \
    && uv export --quiet --frozen --no-hashes --no-dev --no-emit-project --extra vllm -o /opt/locked.txt \
    && uv venv --python /usr/bin/python3 /opt/venv \
    && uv pip install --python /opt/venv --constraints /opt/locked.txt '.[vllm]' \
    && docker/finish.sh

# Without these, a replica first compiles FlashInfer's kernels for several minutes. They are for
# Hopper. For other GPUs, give a list such as --build-arg ARCHITECTURES="sm90a sm100a".
# FlashInfer looks them up with pip.
ARG ARCHITECTURES=sm90a
RUN --mount=from=ghcr.io/astral-sh/uv:0.13.15,source=/uv,target=/bin/uv \
    export UV_NO_CACHE=1 \
    && uv pip install --python /opt/venv pip \
    && flashinfer download-kernels $(printf ' --sm %s' $ARCHITECTURES)

USER 10001
WORKDIR /home/lorafleet
