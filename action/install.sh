#!/usr/bin/env bash
# Installs mlimg's wheel, from $WHEEL or from the release $VERSION of $RELEASES, and puts it on the job's PATH.
set -euo pipefail
home=$RUNNER_TEMP/mlimg
rm -rf "$home"
mkdir -p "$home/bin"

if [ -z "$WHEEL" ]; then
    if [[ $VERSION != v[0-9]* ]]; then
        echo "::error::Use this action at a release's tag, or give one as its version." >&2
        exit 2
    fi
    # With Python, since a runner of one's own may lack gh and jq.
    WHEEL=$(python3 - "$home" <<'END'
import json, os, platform, sys, urllib.request
def get(url, accept):
    request = urllib.request.Request(url, headers={"Accept": accept})
    request.add_unredirected_header("Authorization", "Bearer " + os.environ["GH_TOKEN"])
    return urllib.request.urlopen(request).read()
release = "{GITHUB_API_URL}/repos/{RELEASES}/releases/tags/{VERSION}".format_map(os.environ)
for asset in json.loads(get(release, "application/vnd.github+json"))["assets"]:
    if asset["name"].endswith(platform.machine() + ".whl"):
        path = os.path.join(sys.argv[1], os.path.basename(asset["name"]))
        with open(path, "wb") as file:
            file.write(get(asset["url"], "application/octet-stream"))
        print(path)
        break
else:
    sys.exit(f"{release} has no wheel for {platform.machine()}")
END
    )
fi
python3 -m venv "$home/venv"
"$home/venv/bin/pip" install --quiet "$WHEEL"
# Only mlimg, so that the job keeps its own Python.
ln -s "$home/venv/bin/mlimg" "$home/bin/mlimg"
echo "$home/bin" >>"$GITHUB_PATH"
