# Runs .ci/run, which expects to be root on Debian 12 with a Docker engine. A privileged container provides that.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          # The tests of released projects take the released code from git's history.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - name: Lint and test
        env:
          # The zoo of real models is not distributed.
          PYTEST_ADDOPTS: -k 'not zoo'
        run: |
          docker run --rm --privileged --env PYTEST_ADDOPTS --volume /var/lib/docker \
            --volume "$MAMBA_EXE:/usr/local/bin/micromamba:ro" --volume "$PWD:/edgekiln" --workdir /edgekiln \
            debian:12 bash -ec '
              apt-get update -qq
              apt-get install -y -qq docker.io git python3-venv >/dev/null
              git config --global --add safe.directory /edgekiln
              dockerd >/var/log/dockerd.log 2>&1 &
              timeout 60 sh -c "until docker version >/dev/null 2>&1; do sleep 1; done"
              .ci/run'
