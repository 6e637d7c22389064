# A job for a Docker or Kubernetes executor that is not privileged. docs/containers.md has what the runner needs.
# MLIMG_IMAGE is where you have pushed images/mlimg.toml.
build:
  image: $MLIMG_IMAGE
  script:
    - export DOCKER_CONFIG="$(mktemp -d)"
    - login=$(printf %s "$CI_REGISTRY_USER:$CI_REGISTRY_PASSWORD" | base64 -w0)
    - printf '{"auths":{"%s":{"auth":"%s"}}}' "$CI_REGISTRY" "$login" >"$DOCKER_CONFIG/config.json"
    - git config --global --add safe.directory "$PWD"
    - mlimg build Dockerfile --locked --push "$CI_REGISTRY_IMAGE:$CI_COMMIT_SHA" --cache "$CI_REGISTRY_IMAGE/cache"
