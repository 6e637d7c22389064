# Builds images/app.toml, proves it on a GPU, and only then tags and signs it.
# For OWNER/mlimg, write the repository that has mlimg's releases.
name: image

on:
  push:
    branches: [main]

permissions:
  contents: read
  packages: write
  id-token: write

jobs:
  build:
    runs-on: ubuntu-24.04
    outputs:
      image: ${{ steps.build.outputs.image }}
    steps:
      - uses: actions/checkout@v4
      - &login
        uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - id: build
        uses: OWNER/mlimg@v0.1.0
        with:
          manifest: images/app.toml
          push: ghcr.io/${{ github.repository }}:${{ github.sha }}
          free-disk-space: true

  publish:
    needs: build
    # A runner of your own that has GPUs.
    runs-on: [self-hosted, linux]
    env:
      IMAGE: ${{ needs.build.outputs.image }}
    steps:
      - uses: OWNER/mlimg@v0.1.0
      - *login
      - run: mlimg verify "$IMAGE" --gpu --attach --junit gpu.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-report
          path: gpu.xml
      - uses: sigstore/cosign-installer@v3
      - run: cosign sign --yes "$IMAGE"
      - run: mlimg push "$IMAGE" "${IMAGE%@*}:latest" --no-attestations
