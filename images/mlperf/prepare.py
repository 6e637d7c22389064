#!/usr/bin/env python3
"""Prepares closed/NVIDIA of MLPerf Inference v5.0 to run llama2-70b on this machine.

Run it in that folder. It links build/inference and build/TRTLLM, registers the GPUs
as a system, and writes that system's Offline configuration. Your own systems,
configurations and links are kept.
"""

from __future__ import annotations

import argparse
import ast
import codecs
import contextlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

SYSTEMS = Path("code/common/systems/custom_list.json")
CONFIGS = Path("configs/llama2-70b/Offline/custom.py")
INFERENCE = Path("build/inference")
TRTLLM = Path("build/TRTLLM")
INFERENCE_FILES = ["mlperf.conf", "tools/submission/submission_checker.py"]
TRTLLM_FILES = ["tensorrt_llm/commands/build.py", "examples/quantization/quantize.py"]

# The least GiB of GPU memory for each batch size. The weights take about 66, and the
# batch's KV cache the rest.
BATCH_SIZES = {130: 2048, 90: 768}
# The harness's figure for an H200. One that is too high only makes the run longer.
QPS_PER_GPU = 14.4
# A built-in system may have a configuration already, and a second one needs a suffix.
SUFFIX = "prepared"

# Only the harness knows all its rules for matching a machine, so it is asked.
DETECT = """
import json
from code.common.systems.system_list import DETECTED_SYSTEM, GPU, KnownSystem
name, gpus = DETECTED_SYSTEM.extras.get("name"), DETECTED_SYSTEM.accelerators[GPU]
print("\\ndetected:", json.dumps([name, len(gpus), list(vars(KnownSystem))]))
"""

MARK = re.compile(r"^# mlperf-prepare: (begin|end) ", re.MULTILINE)
BLOCK = re.compile(
    r"^# mlperf-prepare: begin (\w+)\b.*?^# mlperf-prepare: end \1\b[^\n]*\n?",
    re.MULTILINE | re.DOTALL,
)
CONFIG = """\
# mlperf-prepare: begin {name}
# Each run rewrites this. To make it yours, delete the begin and end lines.
from . import AccuracyTarget, ConfigRegistry, HarnessType, PowerSetting
from . import HopperOfflineGPUBaseConfig, KnownSystem


@ConfigRegistry.register(HarnessType.Custom, AccuracyTarget.k_99, PowerSetting.MaxP{suffix})
class Prepared_{name}(HopperOfflineGPUBaseConfig):
    system = KnownSystem.{name}
    gpu_batch_size = {{"llama2-70b": {batch_size}}}
    offline_expected_qps = {qps:.1f}
    # Setting it takes the host's root, and a failure ends the run.
    vboost_slider = None
    # Some revisions of the base class split the model over two GPUs.
    trtllm_build_flags = {{
        "tensor_parallelism": 1,
        "pipeline_parallelism": 1,
        "max_num_tokens": 1536,
        "gemm_swiglu_plugin": "fp8",
    }}
    trtllm_runtime_flags = {{"max_num_tokens": 1536}}


@ConfigRegistry.register(HarnessType.Custom, AccuracyTarget.k_99_9, PowerSetting.MaxP{suffix})
class Prepared_{name}_HighAccuracy(Prepared_{name}):
    pass
# mlperf-prepare: end {name}
"""


class Failure(Exception):
    """Holds a cause and a remedy."""


class Gpu(NamedTuple):
    pci_id: str
    capability: str
    gib: float
    name: str


def check_folder() -> None:
    here = Path.cwd()
    remedy = "Mount closed/NVIDIA of mlcommons/inference_results_v5.0 at /work, and run this there."
    # Submitters' copies mix versions, so VERSION alone does not tell.
    if Path("code/llmlib").is_dir():
        raise Failure(
            f"{here} holds the harness of v5.1 or later, and this image is for v5.0",
            remedy,
        )
    for path in (
        SYSTEMS.with_name("system_list.py"),
        CONFIGS.with_name("__init__.py"),
        Path("VERSION"),
    ):
        if not path.is_file():
            raise Failure(
                f"{here} is not the harness's folder: it has no {path}", remedy
            )
    version = Path("VERSION").read_text("utf-8-sig", "replace").strip()
    if version != "v5.0":
        raise Failure(
            f"{here} holds the harness of {version!r}, and this image is for v5.0",
            remedy,
        )
    for folder in (here, SYSTEMS.parent, CONFIGS.parent, INFERENCE.parent):
        if folder.exists() and not os.access(folder, os.W_OK):
            raise Failure(
                f"user {os.getuid()} cannot write to {folder.absolute()}",
                "Mount it writable, and build the image with `--user host` so that "
                "your files are its user's.",
            )
    if "MLPINF_CUSTOM_DEFINITION_PATH" in os.environ:
        raise Failure(
            f"MLPINF_CUSTOM_DEFINITION_PATH makes the harness ignore {CONFIGS}",
            "Unset it.",
        )


def output_of(command: list[str], failure: str, remedy: str) -> str:
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=300,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(f"{failure}: {error}", remedy) from error
    if done.returncode:
        raise Failure(
            f"{failure}: "
            f"{(done.stdout + done.stderr).strip() or f'status {done.returncode}'}",
            remedy,
        )
    return done.stdout


def find_gpus() -> list[Gpu]:
    remedy = "Start the image with `mlimg run --gpu`, on a machine where nvidia-smi lists the GPUs."
    # The name is last, as it may hold a comma.
    query = "--query-gpu=pci.device_id,compute_cap,memory.total,mig.mode.current,name"
    output = output_of(
        ["nvidia-smi", query, "--format=csv,noheader,nounits"],
        "no GPU: nvidia-smi failed",
        remedy,
    )
    gpus = []
    for line in filter(str.strip, output.splitlines()):
        try:
            pci_id, capability, mib, mig, name = (
                field.strip() for field in line.split(",", 4)
            )
            if mig == "Enabled":
                raise Failure(
                    "a GPU is in MIG mode, and the model needs whole GPUs",
                    "Turn MIG off, or leave it out.",
                )
            gpus.append(Gpu(pci_id, capability, int(mib) / 1024, name))
        except ValueError as error:
            raise Failure(f"cannot read nvidia-smi's line {line!r}", remedy) from error
    if not gpus:
        raise Failure("no GPU: nvidia-smi lists none", remedy)
    return gpus


def check_gpus(gpus: list[Gpu]) -> None:
    if len({gpu.pci_id for gpu in gpus}) > 1:
        kinds = ", ".join(sorted({f"{gpu.name} ({gpu.pci_id})" for gpu in gpus}))
        raise Failure(
            f"one engine cannot serve GPUs of several kinds: {kinds}",
            "Give the container one kind.",
        )
    gpu = gpus[0]
    if gpu.capability != "9.0":
        raise Failure(
            f"{gpu.name} has compute capability {gpu.capability}, and this "
            "configuration is for Hopper (9.0)",
            f"Build the image for that GPU, and write {SYSTEMS} and {CONFIGS} "
            "yourself.",
        )
    if gpu.gib < min(BATCH_SIZES):
        raise Failure(
            f"{gpu.name} has {gpu.gib:.0f} GiB, and the model needs "
            f"{min(BATCH_SIZES)} to run on one GPU (TP 1)",
            f"Write a configuration that splits it over two GPUs in {CONFIGS}, like "
            "the H100 ones in __init__.py.",
        )


def read(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def write(path: Path, data: bytes) -> None:
    """Replaces a file in one step, keeping its mode, its owner and any link to it."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
            with contextlib.suppress(OSError):
                os.chown(partial, path.stat().st_uid, path.stat().st_gid)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_systems() -> dict[str, object]:
    if not SYSTEMS.exists():
        return {}
    remedy = "Correct it, or move it away to start a new one."
    try:
        systems = json.loads(read(SYSTEMS).decode("utf-8-sig"))
    except ValueError as error:
        raise Failure(f"{SYSTEMS} is not JSON: {error}", remedy) from error
    if not isinstance(systems, dict) or not all(
        isinstance(s, dict) and "__obj_class__" in s for s in systems.values()
    ):
        raise Failure(
            f"{SYSTEMS} does not map names to descriptions of systems", remedy
        )
    return systems


def read_configs() -> tuple[str, set[str]]:
    """Returns custom.py, and the names that the user's own part takes from elsewhere."""
    text = read(CONFIGS).decode("utf-8-sig", "surrogateescape")
    # Blank lines keep an error's line number true.
    own = BLOCK.sub(lambda block: "\n" * block[0].count("\n"), text)
    if MARK.search(own):
        raise Failure(
            f"{CONFIGS} has a `# mlperf-prepare:` line without its pair",
            "Delete that line.",
        )
    try:
        nodes = list(
            ast.walk(ast.parse(own.encode("utf-8", "surrogateescape"), CONFIGS.name))
        )
    except (SyntaxError, ValueError) as error:
        raise Failure(
            f"{CONFIGS} is not Python: {error}",
            "Correct it, or move it away to start a new one.",
        ) from error
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    names -= {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    return text, names | {
        node.attr for node in nodes if isinstance(node, ast.Attribute)
    }


def detect(gpus: list[Gpu]) -> tuple[str | None, list[str]]:
    """Returns the system that the harness takes this machine for, and all that it knows."""
    failure = "the harness cannot detect the machine"
    remedy = (
        "Run this in the llama2-70b image, with `mlimg run --gpu`. "
        f"If the error comes from {SYSTEMS}, correct that."
    )
    output = output_of([sys.executable, "-B", "-c", DETECT], failure, remedy)
    name, count, known = json.loads(output.rpartition("\ndetected:")[2].splitlines()[0])
    if count != len(gpus):
        raise Failure(
            f"nvidia-smi shows {len(gpus)} GPUs and CUDA {count}, and the harness "
            "needs them to agree",
            "Unset CUDA_VISIBLE_DEVICES. To run on some of the GPUs, give the "
            "harness `--devices=0,1`.",
        )
    if name and not name.isidentifier():
        raise Failure(
            f"the name of the system {name!r} is not a Python identifier",
            f"Rename it in {SYSTEMS}.",
        )
    return name, known


def describe(gpus: list[Gpu]) -> object:
    """Returns mitten's description of any machine with just these GPUs."""

    def encoded(kind: str, data: object) -> object:
        return {"__obj_class__": f"<class 'nvmitten.{kind}'>", "data": data}

    def component(module: str, kind: str, **fields: object) -> object:
        data = {
            "_component_module": module,
            "_component_classname": kind,
            "_match_ignore_fields": [],
            "fields": fields,
        }
        return encoded("system.component.Description", data)

    module = "nvmitten.nvidia.accelerator"
    # The harness needs the empty DLA list and extras too.
    devices = {
        "DLA": [],
        "GPU": [component(module, "GPU", pci_id=gpu.pci_id) for gpu in gpus],
    }
    entries = [
        {"key.module": module, "key.name": kind, "value": value}
        for kind, value in devices.items()
    ]
    accelerators = encoded("json_utils.ClassKeyedDict", entries)
    return component(
        "nvmitten.system.system", "System", accelerators=accelerators, extras={}
    )


def register(gpus: list[Gpu], systems: dict[str, object]) -> tuple[str, list[str]]:
    """Makes the harness know this machine, and returns its name and all systems'."""
    old = read(SYSTEMS)
    if old.startswith(codecs.BOM_UTF8):
        write(SYSTEMS, old[len(codecs.BOM_UTF8) :])
        print(
            f"Removed the byte order mark from {SYSTEMS}, as the harness cannot read "
            "one"
        )
    name, known = detect(gpus)
    if name:
        print(
            f"Kept the system {name}, which matches: it is "
            f"{f'in {SYSTEMS}' if name in systems else 'built in'}"
        )
        return name, known
    model = "_".join(
        word for word in re.findall("[A-Za-z0-9]+", gpus[0].name) if word != "NVIDIA"
    )
    stem = f"{model if model[:1].isalpha() else 'GPU_' + model}x{len(gpus)}"
    name = next(
        n
        for n in (stem, *(f"{stem}_{i + 2}" for i in range(len(known))))
        if n not in known
    )
    systems[name] = describe(gpus)
    text = json.dumps(systems, indent=2) + "\n"
    write(SYSTEMS, text.replace("\n", "\r\n" if b"\r\n" in old else "\n").encode())
    print(f"Wrote the system {name} to {SYSTEMS}")
    return name, [*known, name]


def configure(text: str, name: str, block: str, known: list[str]) -> bool:
    """Makes `block` this system's part of custom.py, and returns whether that is new."""
    newline = "\r\n" if "\r\n" in text else "\n"
    block = block.replace("\n", newline)
    # A block for a system that is gone would stop the whole file from loading.
    new = BLOCK.sub(
        lambda old: block if old[1] == name else old[0] if old[1] in known else "", text
    )
    if block not in new:
        new += (newline * 2 if new else "") + block
    if new != text:
        bom = codecs.BOM_UTF8 if read(CONFIGS).startswith(codecs.BOM_UTF8) else b""
        write(CONFIGS, bom + new.encode("utf-8", "surrogateescape"))
    return new != text


def find_package(inference: Path, quantization: Path) -> Path:
    """Returns TensorRT-LLM's installed folder, after checking that the links will lead somewhere."""
    remedy = "Run this in the llama2-70b image."
    # Importing it would load CUDA and start MPI.
    spec = importlib.util.find_spec("tensorrt_llm")
    if not spec or not spec.origin:
        raise Failure("tensorrt_llm is not installed", remedy)
    for path in (
        *(inference / file for file in INFERENCE_FILES),
        quantization / "quantize.py",
    ):
        if not path.is_file():
            raise Failure(f"{path} is missing", remedy)
    return Path(spec.origin).parent


def link(path: Path, target: Path) -> None:
    if path.is_symlink() and os.readlink(path) == str(target):
        print(f"Kept the link {path} -> {target}")
        return
    if path.exists() and not path.is_symlink():
        print(f"Kept your own {path}")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)
    print(f"Linked {path} -> {target}")


def keep(path: Path, needed: list[str]) -> None:
    print(f"Kept your own {path}")
    missing = [file for file in needed if not (path / file).is_file()]
    if missing:
        print(
            f"warning: {path} has no {missing[0]}. Move it away and run this again.",
            file=sys.stderr,
        )


def link_trees(inference: Path, quantization: Path, package: Path) -> None:
    if os.path.lexists(INFERENCE) and INFERENCE.resolve() != inference.resolve():
        keep(INFERENCE, INFERENCE_FILES)
    else:
        link(INFERENCE, inference)

    # A real folder, as the engine build runs in it and writes its timing cache there.
    ours = TRTLLM / ".mlperf-prepare"
    if os.path.lexists(TRTLLM) and not ours.exists():
        keep(TRTLLM, TRTLLM_FILES)
        return
    TRTLLM.mkdir(parents=True, exist_ok=True)
    ours.touch()
    link(TRTLLM / "tensorrt_llm", package)
    link(TRTLLM / "examples/quantization", quantization)
    # The harness runs quantize.py as a module. Without this file, any installed
    # package named `examples` would win.
    (TRTLLM / "examples/__init__.py").touch()


def prepare(batch_size: int | None, inference: Path, quantization: Path) -> None:
    check_folder()
    gpus = find_gpus()
    check_gpus(gpus)
    package = find_package(inference, quantization)
    systems = read_systems()
    configs, used = read_configs()
    print(f"Found {len(gpus)} x {gpus[0].name}, {gpus[0].gib:.0f} GiB each")

    name, known = register(gpus, systems)
    run_args = "--benchmarks=llama2-70b --scenarios=Offline"
    # A class that builds on the generated one is no replacement for it.
    if name in used and not used & {
        f"Prepared_{name}",
        f"Prepared_{name}_HighAccuracy",
    }:
        if batch_size:
            raise Failure(
                f"--batch-size would not apply, as {CONFIGS} has your own "
                f"configuration for {name}",
                "Set gpu_batch_size there, or delete your classes to get generated "
                "ones.",
            )
        if configure(configs, name, "", known):
            print(
                f"Removed generated configurations that no longer apply from {CONFIGS}"
            )
        print(
            f"Kept your own configuration for {name} in {CONFIGS}. Delete it to get a "
            "generated one."
        )
    else:
        batch_size = batch_size or max(
            size for least, size in BATCH_SIZES.items() if gpus[0].gib >= least
        )
        suffix = "" if name in systems else f', "{SUFFIX}"'
        run_args += f" --config_suffix={SUFFIX}" if suffix else ""
        block = CONFIG.format(
            name=name, suffix=suffix, batch_size=batch_size, qps=QPS_PER_GPU * len(gpus)
        )
        verb = "Wrote" if configure(configs, name, block, known) else "Kept"
        print(
            f"{verb} the Offline configuration (99% and 99.9%, TP 1, batch size "
            f"{batch_size}) in {CONFIGS}"
        )

    link_trees(inference, quantization, package)
    if Path.cwd() != Path("/work"):
        print(
            "warning: the harness builds and runs engines only with this folder at "
            "/work.",
            file=sys.stderr,
        )
    print(f'Next: make generate_engines RUN_ARGS="{run_args}"')


def main() -> int:
    parser = argparse.ArgumentParser(prog="mlperf-prepare", description=__doc__)
    parser.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help="requests on a GPU at once (default: by its memory)",
    )
    for flag, default, what in (
        ("--inference", "/opt/mlperf/inference", "mlcommons/inference"),
        ("--quantization", "/app/tensorrt_llm/examples/quantization", "quantize.py"),
    ):
        parser.add_argument(
            flag,
            type=Path,
            default=default,
            metavar="DIR",
            help=f"has {what} (default: {default})",
        )
    args = parser.parse_args()
    if args.batch_size is not None and args.batch_size < 1:
        parser.error("--batch-size must be 1 or more")
    try:
        prepare(
            args.batch_size, args.inference.absolute(), args.quantization.absolute()
        )
    except Failure as failure:
        print("error:", "\n".join(failure.args), file=sys.stderr)
        return 1
    except OSError as error:
        print(
            f"error: {error}\nCheck the folder's permissions and free space, and run "
            "this again.",
            file=sys.stderr,
        )
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
