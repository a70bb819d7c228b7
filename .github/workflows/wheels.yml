name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:
    inputs:
      metal-runner:
        description: The label of a Mac for the Metal tests. A hosted one may have no usable GPU.
        default: macos-15

permissions:
  contents: read

jobs:
  # pyproject.toml says which wheels, and has each run `packmul selftest` on the CPU.
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: linux-x86_64, runner: ubuntu-24.04 }
          - { platform: linux-aarch64, runner: ubuntu-24.04-arm }
          - { platform: macos-arm64, runner: macos-15 }
    name: build (${{ matrix.platform }})
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install cibuildwheel==4.4.0
      - run: python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.platform }}
          path: dist/*.whl
          if-no-files-found: error

  metal:
    needs: build
    if: ${{ !cancelled() }} # It needs only the Mac's wheels.
    runs-on: ${{ inputs.metal-runner || 'macos-15' }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v6
        with:
          name: wheels-macos-arm64
          path: dist
      - run: python -m pip install dist/*-cp312-*.whl -r requirements/test.txt
      # Without one, `selftest` would pass on the CPU alone.
      - name: Check that PyTorch can use the GPU
        id: gpu
        run: python -c 'import torch; assert torch.ones(2, device="mps").sum() == 2'
      - run: packmul selftest
      - run: pytest tests/gpu --backend metal --ignore tests/gpu/compilers
        if: ${{ !cancelled() && steps.gpu.outcome == 'success' }}
