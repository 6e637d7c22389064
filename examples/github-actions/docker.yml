# A workflow that was written for Docker. Only the step with mlimg is new: it stands for docker/setup-buildx-action.
# For OWNER/mlimg, write the repository that has mlimg's releases.
name: docker

on:
  push:
    branches: [main]

permissions:
  contents: read
  packages: write

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: OWNER/mlimg@v0.1.0
        with:
          buildx: true
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - uses: docker/build-push-action@v6
        with:
          context: .
          push: true
          tags: ghcr.io/team/app:${{ github.sha }}
          cache-from: type=registry,ref=ghcr.io/team/app:cache
          cache-to: type=registry,ref=ghcr.io/team/app:cache,mode=max
