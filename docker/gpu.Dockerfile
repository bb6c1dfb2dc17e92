# BASE is a tag of NVIDIA's TensorRT container with Python 3.12 or later. Its TensorRT is the one that is used.
ARG BASE
FROM ${BASE}
# The CUDA major version of BASE: 13, or 12 for a driver before 580.
ARG CUDA=13
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN python3 -m venv --system-site-packages /opt/venv \
    && case "$CUDA" in 12) build=cu126 ;; 13) build=cu130 ;; *) echo "CUDA must be 12 or 13, got $CUDA" && exit 1 ;; esac \
    && /opt/venv/bin/pip install --no-cache-dir uv \
    && /opt/venv/bin/python -m uv pip install --no-cache --torch-backend "$build" torch torchvision \
    && /opt/venv/bin/pip install --no-cache-dir "/src[yolo-headless,timm,cu$CUDA]" && rm -r /src
RUN useradd --create-home deploy && install -d -o deploy /models
ENV PATH=/opt/venv/bin:$PATH XDG_CACHE_HOME=/tmp/cache XDG_STATE_HOME=/tmp/state USER=deploy
USER deploy
WORKDIR /models
ENTRYPOINT ["repvit-deploy"]
