# Builds what a release is made of, and leaves it as artifacts. Publishing is a separate, manual step.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95.0"

jobs:
  wheels:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        platform: [x86-64, aarch64, windows]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component rust-src
      - run: pip install maturin ziglang
      - run: cargo xtask wheels ${{ matrix.platform }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.platform }}
          path: target/wheels/*.whl

  crates:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: .ci/package
      - uses: actions/upload-artifact@v4
        with:
          name: crates
          path: target/package/*.crate
