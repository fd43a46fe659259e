# From the repository's root:  docker build -f images/Dockerfile --target cpu|cuda|vllm -t IMAGE .
# BASE is any image with Python 3.11 and venv, and for a GPU with Python.h, which Triton includes.
# The optional secrets `pipconf` and `ca` lead pip to a private index.
ARG BASE=python:3.11-slim-bookworm

FROM $BASE AS pip
RUN python3 -m venv /venv
COPY --chmod=755 images/install /usr/local/bin/install-packages
COPY images/requirements.txt /requirements.txt

FROM pip AS cpu-packages
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=type=secret,id=pipconf --mount=type=secret,id=ca --mount=source=images/wheels,target=/wheels \
    install-packages ${TORCH_INDEX:+--index-url $TORCH_INDEX} --no-deps -c /requirements.txt torch \
    && install-packages -r /requirements.txt

# PyPI's torch brings its own CUDA libraries, so the base needs none.
FROM pip AS cuda-packages
RUN --mount=type=secret,id=pipconf --mount=type=secret,id=ca install-packages -r /requirements.txt

# vLLM needs older releases of three packages, and the older transformers does not use `kernels`.
FROM pip AS vllm-packages
RUN --mount=type=secret,id=pipconf --mount=type=secret,id=ca \
    grep -vE '^(fastapi|kernels|numpy|transformers)==' /requirements.txt > /beside-vllm.txt \
    && install-packages -r /beside-vllm.txt vllm==0.32.0

FROM pip AS project
COPY pyproject.toml README.md /project/
COPY src /project/src
RUN --mount=type=secret,id=pipconf --mount=type=secret,id=ca install-packages --no-deps --prefix /trimtab /project

FROM $BASE AS runtime
RUN useradd --uid 10001 --home-dir /tmp --no-create-home trimtab
# All that is written lies below /tmp, so the root file system can be read-only.
ENV PATH=/venv/bin:$PATH HOME=/tmp USER=trimtab HF_HOME=/tmp/huggingface PYTHONUNBUFFERED=1
WORKDIR /tmp
USER 10001
CMD ["trimtab", "--help"]

FROM runtime AS gpu
USER root
# Triton compiles the kernels of flex attention and of vLLM as they are first used.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
USER 10001
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM gpu AS cuda
COPY --from=cuda-packages /venv /venv
COPY --from=project /trimtab /venv

FROM gpu AS vllm
COPY --from=vllm-packages /venv /venv
COPY --from=project /trimtab /venv

FROM runtime AS cpu
COPY --from=cpu-packages /venv /venv
COPY --from=project /trimtab /venv
