name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # .ci/versions needs all four. The last one becomes `python3`, with which .ci/run makes .venv.
          python-version: |
            3.8
            3.13
            3.12
            3.11
      - run: .ci/run
