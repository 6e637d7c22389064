# Opens a pull request each week with the newest pins. OWNER is as in image.yml.
name: upgrade

on:
  schedule:
    - cron: "0 5 * * 1"
  workflow_dispatch:

permissions:
  contents: write
  pull-requests: write

jobs:
  upgrade:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: OWNER/mlimg@v0.1.0
      # Lines start with +, - or ~, which a diff block colours.
      - run: (echo '```diff' && mlimg lock images/app.toml --upgrade && echo '```') >"$RUNNER_TEMP/changes.md"
      - uses: peter-evans/create-pull-request@v7
        with:
          branch: upgrade-pins
          title: Upgrade the image's pins
          commit-message: Upgrade the image's pins
          body-path: ${{ runner.temp }}/changes.md
