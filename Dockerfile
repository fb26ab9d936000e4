# For a rented NVIDIA GPU. This image has never been built or run: see docs/installing.md.
# torch's wheel brings CUDA's libraries, so only the driver has to come from the host.
FROM python:3.12-slim

# Triton builds a small C launcher for each kernel that --compile makes.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/latentsmith
COPY constraints.txt .
# pip's arguments for torch. The default build needs a driver of 580 or newer.
ARG TORCH=torch
RUN pip install --no-cache-dir --constraint constraints.txt ${TORCH}

COPY . .
ARG EXTRAS=quant,s3,tensorboard
RUN pip install --no-cache-dir --constraint constraints.txt --editable ".[${EXTRAS}]"

# Downloads, the store and compiled kernels go on the volume, to outlast the container.
ENV HF_HOME=/workspace/huggingface \
    XDG_CACHE_HOME=/workspace/cache \
    TORCHINDUCTOR_CACHE_DIR=/workspace/cache/inductor \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /workspace
CMD ["bash"]
