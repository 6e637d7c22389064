# Builds images/app.toml, proves it on a GPU, and only then tags and signs it. A schedule upgrades the pins.
# The runners are shell executors that have mlimg and cosign; container.yml is for other executors.
# GitLab's registry may refuse the SBOMs and the cache, which is a warning. It would refuse `verify --attach` too.
stages: [build, publish]

default:
  before_script:
    - export DOCKER_CONFIG="$(mktemp -d)"
    - printf %s "$CI_REGISTRY_PASSWORD" | cosign login "$CI_REGISTRY" --username "$CI_REGISTRY_USER" --password-stdin

build:
  stage: build
  rules: &on-main
    - if: $CI_PIPELINE_SOURCE == "push" && $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  script:
    - mlimg lock images/app.toml --check
    - digest=$(mlimg build images/app.toml --locked --verify --push "$CI_REGISTRY_IMAGE:$CI_COMMIT_SHA" --cache "$CI_REGISTRY_IMAGE/cache")
    - echo "IMAGE=$CI_REGISTRY_IMAGE@$digest" >image.env
  artifacts:
    reports:
      dotenv: image.env

publish:
  stage: publish
  tags: [gpu]
  rules: *on-main
  id_tokens:
    SIGSTORE_ID_TOKEN:
      aud: sigstore
  script:
    - mlimg verify "$IMAGE" --gpu --junit gpu.xml
    - cosign sign --yes "$IMAGE"
    - mlimg push "$IMAGE" "$CI_REGISTRY_IMAGE:latest" --no-attestations
  artifacts:
    when: always
    reports:
      junit: gpu.xml

# Needs PUSH_TOKEN, a project access token that may write to the repository.
upgrade:
  stage: build
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
  script:
    - changes=$(mlimg lock images/app.toml --upgrade)
    - if git diff --quiet; then exit 0; fi
    - git -c user.name=mlimg -c user.email="$GITLAB_USER_EMAIL" commit -a -m "Upgrade the image's pins" -m "$(printf '```diff\n%s\n```' "$changes")"
    - git push --force -o merge_request.create "https://oauth2:$PUSH_TOKEN@$CI_SERVER_HOST/$CI_PROJECT_PATH.git" HEAD:refs/heads/upgrade-pins
