name: mlimg
description: Installs mlimg, and builds, verifies and pushes a locked image.

inputs:
  version:
    description: The release to install, such as v0.1.0. The default is the tag that this action is used at.
  wheel:
    description: A wheel of mlimg to install in place of a release's.
  manifest:
    description: The manifest, whose lock must be fresh. With none, mlimg is only installed.
  push:
    description: Where to push, as HOST/REPOSITORY[:TAG]. Log in first.
  cache:
    description: The repository for shared results. The default is that of `push` with -cache added; `none` turns it off.
  verify:
    description: Whether the image must pass its checks before it is tagged.
    default: "true"
  buildx:
    description: Whether `docker build`, Compose and docker/build-push-action are to build with mlimg in the rest of the job.
    default: "false"
  free-disk-space:
    description: Whether to delete the SDKs that a GitHub-hosted runner comes with. A runner of your own is left alone.
    default: "false"
  token:
    description: For downloading the release.
    default: ${{ github.token }}

outputs:
  digest:
    description: The image's digest.
    value: ${{ steps.build.outputs.digest }}
  image:
    description: The pushed image, as HOST/REPOSITORY@DIGEST.
    value: ${{ steps.build.outputs.image }}

runs:
  using: composite
  steps:
    - shell: bash
      run: '"$GITHUB_ACTION_PATH/action/install.sh"'
      env:
        WHEEL: ${{ inputs.wheel }}
        VERSION: ${{ inputs.version || github.action_ref }}
        RELEASES: ${{ github.action_repository }}
        GH_TOKEN: ${{ inputs.token }}
    - shell: bash
      run: '"$GITHUB_ACTION_PATH/action/prepare.sh"'
      env:
        FREE_DISK_SPACE: ${{ inputs.free-disk-space }}
        BUILDX: ${{ inputs.buildx }}
    - id: build
      shell: bash
      run: '"$GITHUB_ACTION_PATH/action/build.sh"'
      env:
        MANIFEST: ${{ inputs.manifest }}
        PUSH: ${{ inputs.push }}
        CACHE: ${{ inputs.cache }}
        VERIFY: ${{ inputs.verify }}
