# docker build -t shardchat .                          add --build-arg FLASH=1 for flash-attn
#                                                      add --build-arg TORCH=cu126 for a driver before 580, V100 or P40
# docker run --gpus all --stop-timeout 60 -p 127.0.0.1:7860:7860 -v models:/models -v chats:/data shardchat --gpus 0,1
#
# PyTorch's wheels bring their own CUDA libraries, so the image needs only the host's driver.
ARG FLASH=0
ARG TORCH=cu130

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/shardchat/bin:$PATH

FROM nvidia/cuda:13.0.2-devel-ubuntu22.04 AS toolkit-cu130
FROM nvidia/cuda:12.6.3-devel-ubuntu22.04 AS toolkit-cu126
# hadolint ignore=DL3006
FROM toolkit-${TORCH} AS toolkit

FROM base AS install-0
ARG TORCH
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY requirements.txt .
COPY scripts/install_*.py scripts/
COPY models/hardware/builds.py models/hardware/driver.py models/hardware/
RUN python -m venv /opt/shardchat && /opt/shardchat/bin/python -m scripts.install_torch "$TORCH" \
    && pip install -r requirements.txt

# flash-attn is compiled against the torch just installed, with the compiler of that torch's CUDA.
FROM install-0 AS install-1
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
ARG MAX_JOBS=4
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ git && rm -rf /var/lib/apt/lists/* \
    && CUDA_HOME=/usr/local/cuda python -m scripts.install_flash_attn

# hadolint ignore=DL3006
FROM install-${FLASH} AS installed
WORKDIR /source
COPY . .
RUN pip install --no-deps .

FROM base
# Triton, which PyTorch and bitsandbytes call on, compiles its launchers at run time. The font is for PDFs in Chinese.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev fonts-wqy-microhei \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 shardchat && install -d -o shardchat /models /data
COPY --from=installed /opt/shardchat /opt/shardchat
ENV HF_HOME=/models SHARDCHAT_DATA_DIR=/data SHARDCHAT_HOST=0.0.0.0 SHARDCHAT_PORT=7860 \
    SHARDCHAT_IN_DOCKER=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
VOLUME ["/models", "/data"]
EXPOSE 7860
# The first start downloads the model.
HEALTHCHECK --interval=30s --timeout=10s --start-period=60m \
    CMD ["python", "-c", "import os, urllib.request as web; web.urlopen('http://127.0.0.1:%s/ready' % os.environ['SHARDCHAT_PORT'])"]
ENTRYPOINT ["shardchat"]
