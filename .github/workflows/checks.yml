name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # A hosted runner has about 14 GB free, and PyTorch with CUDA goes into two environments at a time.
  UNUSED_TOOLS: /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
  PYTEST_ADDOPTS: --durations=40

jobs:
  nox:
    name: ${{ matrix.session }} ${{ matrix.arguments }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      # Each session has a runner of its own, since one disk would not hold all their environments.
      matrix:
        session:
          - lint
          - quick
          - rehearsal
          - packages
          - family
          - deploy
          - quantized
          - clients
          - trl
          - migration
          - tensor_parallel
          - vllm(cpu-0.29.0)
          - vllm(cpu-0.32.0)
          - vllm(official-0.29.0)
          - vllm(official-0.32.0)
          - vllm(official-0.35.0)
          - matrix-3.11(lowest)
          - matrix-3.12(lowest)
          - matrix-3.12(pinned)
        include:
          - { session: full, arguments: --shard=1/3 }
          - { session: full, arguments: --shard=2/3 }
          - { session: full, arguments: --shard=3/3 }
          - { session: soak, arguments: --short }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room
        run: xargs sudo rm -rf <<< "$UNUSED_TOOLS"
      - uses: actions/setup-python@v5
        with:
          # The last one is the default.
          python-version: |
            3.12
            3.11
      - name: Install actionlint
        if: matrix.session == 'deploy'
        run: |
          "$CONDA/bin/conda" create --yes --prefix "$RUNNER_TEMP/tools" --override-channels --channel conda-forge actionlint=1.7.12
          echo "$RUNNER_TEMP/tools/bin" >> "$GITHUB_PATH"
      - name: Install uv
        run: python -m venv .uv && .uv/bin/pip install -q uv
      - name: Run the session
        env:
          SESSION: ${{ matrix.session }}
          ARGUMENTS: ${{ matrix.arguments }}
        run: .uv/bin/uv run --python 3.11 nox -s "$SESSION" -- ${ARGUMENTS:+"$ARGUMENTS"}

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room
        run: xargs sudo rm -rf <<< "$UNUSED_TOOLS"
      - run: docker build --tag omni --build-arg WITH_PIPER=1 .
      - run: docker run --rm omni chat "Why is the sky blue?" -o answer.wav
