name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        # A binary needs the glibc that it was linked against or a later one, so Linux builds where that is 2.28.
        include:
          - { os: ubuntu-24.04, container: quay.io/pypa/manylinux_2_28_x86_64 }
          - { os: ubuntu-24.04-arm, container: quay.io/pypa/manylinux_2_28_aarch64 }
          - { os: macos-latest }
          - { os: windows-latest }
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - name: Install rustup, and choose the container's Python
        if: matrix.container
        run: |
          curl --proto '=https' --fail --silent --show-error https://sh.rustup.rs | sh -s -- -y --default-toolchain none
          printf '%s\n' "$HOME/.cargo/bin" /opt/python/cp312-cp312/bin >>"$GITHUB_PATH"
      - uses: actions/setup-python@v6
        if: ${{ !matrix.container }}
        with:
          python-version: "3.12"
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: python -m pip install maturin && python tools/release.py
      - name: Check the wheel's version against the tag, and have it answer
        run: |
          python -m pip install dist/*.whl
          [[ $(ternion --version) == "ternion ${GITHUB_REF_NAME#v}" ]]
          ternion run models/story-bitnet "Tell me a story about a brave fox." --device cpu -n 4 </dev/null | grep 'Once upon a time'
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist/*
          if-no-files-found: error

  draft:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - run: |
          sha256sum ternion-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --repo "$GITHUB_REPOSITORY" --notes "See CHANGELOG.md." ternion-* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
