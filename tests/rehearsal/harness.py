"""Runs MLPerf's real harness in the image, on a stand-in driver that shows eight H200 NVL."""

import json
import shutil

from common import HERE, WORK, fresh, library, mlimg, note, run, write

CDI = WORK / "cdi"
# It exits 0 when it knows no system, so only its log tells.
EXPECTED = [
    "Detected system ID: H200_NVLx8",
    "-b2048-fp8-tp1pp1-custom_k_99_MaxP/rank0.engine does not exist",
]
SCRIPT = """mlperf-prepare && mlperf-prepare
python3 -m code.main --benchmarks=llama2-70b --scenarios=Offline --action=run_harness 2>&1 || true"""


def driver():
    folder = fresh(WORK / "driver")
    mounts = {HERE / "driver/nvidia-smi": "/usr/bin/nvidia-smi"}
    for name in ["libcuda.so.1", "libnvrtc.so.12"]:
        library(
            folder / name, (HERE / "driver/driver.c").read_text(), f"-Wl,-soname,{name}"
        )
        mounts[folder / name] = f"/usr/local/nvidia/lib64/{name}"
    edits = {
        "mounts": [
            {"hostPath": str(host), "containerPath": inside}
            for host, inside in mounts.items()
        ]
    }
    devices = [{"name": "all", "containerEdits": edits}]
    write(
        CDI / "nvidia.json",
        json.dumps(
            {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
        ),
    )


def rehearse(harness, project):
    driver()
    copy = fresh(WORK / "closed-nvidia")
    shutil.copytree(
        harness,
        copy,
        symlinks=True,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("results"),
    )
    run("chown", "-hR", "1000:1000", copy)
    log = mlimg(
        "run",
        "--gpu",
        "-v",
        f"{copy}:/work",
        "--",
        "bash",
        "-c",
        SCRIPT,
        store="store",
        folder=project,
    )
    print(log, flush=True)
    if missing := [line for line in EXPECTED if line not in log]:
        raise SystemExit(f"The harness did not log `{missing[0]}`")
    note(
        True,
        f"the MLPerf harness in {harness}, which knew the system and stopped only at the missing engine",
    )
    note(False, "the GPU driver")
