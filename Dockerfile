# The `omni` command, for an NVIDIA GPU or a CPU. PyTorch's wheels bring CUDA. See docs/guide/deployment.md.
FROM python:3.12-slim

# Triton compiles its launcher with a C compiler on first use.
# tini passes signals to the server alone, and reaps what a killed worker leaves.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev tini \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv==0.13.15

# Any value adds piper-tts, the voice of the `cascade` model, which is GPL-3.
ARG WITH_PIPER
ARG UV_PROJECT_ENVIRONMENT=/opt/omni
WORKDIR /src

# The dependencies first, at the versions that pyproject.toml pins, so that a change of code keeps this layer.
COPY pyproject.toml ./
COPY packages/omni-connectors/pyproject.toml packages/omni-connectors/
COPY packages/omni-core/pyproject.toml packages/omni-core/
COPY packages/omni-models/pyproject.toml packages/omni-models/
COPY packages/omni-entrypoints/pyproject.toml packages/omni-entrypoints/
RUN uv sync --no-cache --compile-bytecode --no-dev --package omni-entrypoints ${WITH_PIPER:+--extra piper} \
    --no-install-workspace
COPY packages packages
RUN uv sync --no-cache --compile-bytecode --no-dev --package omni-entrypoints ${WITH_PIPER:+--extra piper} \
    --no-editable \
    && rm uv.lock

# A named volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --create-home omni \
    && install --directory --owner omni /data/models /data/voices /data/compiled
ENV PATH=/opt/omni/bin:$PATH \
    HF_HOME=/data/models \
    SPEAKER_SAMPLES_DIR=/data/voices \
    TRITON_CACHE_DIR=/data/compiled/triton
USER 10001
WORKDIR /home/omni

EXPOSE 8000
ENTRYPOINT ["tini", "--", "omni"]
CMD ["--help"]
