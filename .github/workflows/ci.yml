name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  check:
    # The Debian release that the tests are developed on. Ubuntu's chromium is a snap, and it lets
    # no user mount the small disks that the tests fill.
    runs-on: ubuntu-latest
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --privileged --init
    timeout-minutes: 30
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      # Installs the test servers, then calls make lint, test, test-slow, test-hive and test-install.
      - run: .ci/run
