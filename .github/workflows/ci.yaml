name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: true

env:
  # The runner's unused toolchains, whose room torch, vLLM and the images need.
  UNUSED: /usr/local/lib/android /usr/share/dotnet /usr/share/swift /usr/local/.ghcup /opt/hostedtoolcache

jobs:
  test:
    runs-on: ubuntu-24.04  # its Python is the images', and it has conda and Chrome
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        part: [unit, engine, fleet]  # together, `make test`
    env:
      RAYSERVICE_CRD: /tmp/ray.io_rayservices.yaml
      PYTEST_ADDOPTS: -W "error:The hub withholds"  # no stand-in for the default model
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - run: xargs sudo rm -rf <<<"$UNUSED"
      - name: Fetch KubeRay's CRD
        run: |
          curl --fail --silent --show-error --retry 3 --output "$RAYSERVICE_CRD" \
            https://raw.githubusercontent.com/ray-project/kuberay/v1.7.0/ray-operator/config/crd/bases/ray.io_rayservices.yaml
          echo "0a8fc325e6e22b9231c1f282b309555e2ecf94227ca20a03df3d1d9a403907ab  $RAYSERVICE_CRD" | sha256sum --check
      - run: make test-${{ matrix.part }}

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        hardware: [cpu, cuda, hpu]
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - run: xargs sudo rm -rf <<<"$UNUSED"
      - run: docker build --file docker/${{ matrix.hardware }}.Dockerfile --tag lorafleet .
      - name: Import the application, as restricted as in the chart
        run: |
          docker run --rm --network none --read-only --cap-drop ALL --tmpfs /tmp \
            --tmpfs /home/lorafleet:uid=10001 --env TORCH_DEVICE_BACKEND_AUTOLOAD=0 \
            --entrypoint python lorafleet -c 'import lorafleet_cluster.serve.app'
