FROM python:3.14-slim
# An index of torch's CPU builds makes the image several GB smaller.
ARG TORCH_INDEX
COPY . /src
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision \
    && pip install --no-cache-dir "/src[yolo-headless,timm,openvino,ncnn]" && rm -r /src
RUN useradd --create-home deploy && install -d -o deploy /models
ENV XDG_CACHE_HOME=/tmp/cache XDG_STATE_HOME=/tmp/state USER=deploy
USER deploy
WORKDIR /models
ENTRYPOINT ["repvit-deploy"]
