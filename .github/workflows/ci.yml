name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: make ${{ matrix.targets }} (${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", targets: lint typing test test-long }
          - { python: "3.14", targets: test test-long }
          - { python: "3.11", targets: parity pretrained notebooks }
          - { python: "3.11", targets: installs }
    env:
      # PyTorch's CPU build, which is a small fraction of the CUDA one on PyPI.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.targets }}
