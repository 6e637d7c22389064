"""Runs mlperf-prepare on a miniature of closed/NVIDIA, with a stand-in nvidia-smi."""

from __future__ import annotations

import codecs
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parents[2]
NAME = "H200_NVLx8"

# Like the harness: built-in systems come first, and the first match wins.
SYSTEM_LIST = """
import json, os, pathlib, re, subprocess, types

GPU = "GPU"
query = ["nvidia-smi", "--query-gpu=pci.device_id", "--format=csv,noheader"]
ids = subprocess.check_output(query, text=True).split()
if "CUDA_VISIBLE_DEVICES" in os.environ:
    ids = ids[: len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))]
known = {"H200_SXMx2": ["0x233510DE"] * 2}
custom = pathlib.Path("code/common/systems/custom_list.json")
for name, system in (json.loads(custom.read_text()) if custom.exists() else {}).items():
    known[name] = re.findall("0x[0-9A-F]+", json.dumps(system))
KnownSystem = types.SimpleNamespace(**{name: name for name in known})
matches = [{"name": name} for name in known if known[name] == ids]
DETECTED_SYSTEM = types.SimpleNamespace(
    accelerators={GPU: ids}, extras=(matches or [{}])[0]
)
print("a banner", end="")
"""
OFFLINE = """
from code.common.systems.system_list import KnownSystem

class HarnessType: Custom = "custom"
class AccuracyTarget: k_99, k_99_9 = "99", "99.9"
class PowerSetting: MaxP = "MaxP"
class HopperOfflineGPUBaseConfig: vboost_slider = 1

class ConfigRegistry:
    all = {}

    @classmethod
    def register(cls, harness, accuracy, power, *suffix):
        def add(config):
            key = " ".join([config.system, accuracy, *suffix])
            assert key not in cls.all
            cls.all[key] = {n: getattr(config, n) for n in dir(config) if n[0] != "_"}
            return config
        return add
"""
LOAD = """
import importlib, json
custom = importlib.import_module("configs.llama2-70b.Offline.custom")
print("\\n" + json.dumps(custom.ConfigRegistry.all))
"""
OWN_CONFIG = """\
# Größe
from . import *

@ConfigRegistry.register(HarnessType.Custom, AccuracyTarget.k_99, PowerSetting.MaxP)
class Own(HopperOfflineGPUBaseConfig):
    system = KnownSystem.{}
    gpu_batch_size = 7
"""


def own_system(pci_id: str, count: int) -> object:
    return {"__obj_class__": "Description", "data": [pci_id] * count}


def put(path: Path, content: str | bytes = "") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


class PrepareTest(unittest.TestCase):
    def setUp(self) -> None:
        self.root = Path(tempfile.mkdtemp()).resolve()
        self.addCleanup(shutil.rmtree, self.root)
        self.work = self.root / "a folder"
        self.systems = self.work / "code/common/systems/custom_list.json"
        self.configs = self.work / "configs/llama2-70b/Offline/custom.py"
        self.trtllm = self.work / "build/TRTLLM"
        put(self.work / "VERSION", "v5.0\n")
        put(self.work / "code/__init__.py")
        put(self.systems.with_name("system_list.py"), SYSTEM_LIST)
        put(self.configs.with_name("__init__.py"), OFFLINE)
        put(self.root / "inference/mlperf.conf")
        put(self.root / "inference/tools/submission/submission_checker.py")
        put(self.root / "quantization/quantize.py", "print('quantized')")
        put(self.root / "site/tensorrt_llm/__init__.py", "raise OSError('no driver')")
        put(self.root / "site/tensorrt_llm/commands/build.py")
        (self.root / "bin").mkdir()
        (self.root / "bin/python3").symlink_to(sys.executable)
        shutil.copy(PROJECT / "tests/rehearsal/driver/nvidia-smi", self.root / "bin")
        shutil.copy(PROJECT / "images/mlperf/prepare.py", self.root / "bin")
        self.env = {
            "PATH": str(self.root / "bin"),
            "PYTHONPATH": str(self.root / "site"),
            "PYTHONDONTWRITEBYTECODE": "1",
        }

    def show(self, *gpus: dict[str, str]) -> None:
        self.env["STAND_IN_GPUS"] = json.dumps(gpus)

    def start(self, *command: str, **options: Any) -> subprocess.CompletedProcess[str]:
        options.setdefault("cwd", self.work)
        return subprocess.run(
            command,
            env=self.env,
            capture_output=True,
            text=True,
            check=False,
            **options,
        )

    def attempt(self, *args: str, **options: Any) -> subprocess.CompletedProcess[str]:
        paths = [f"--{n}={self.root / n}" for n in ("inference", "quantization")]
        return self.start("prepare.py", *paths, *args, **options)

    def prepare(self, *args: str) -> str:
        done = self.attempt(*args)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout + done.stderr

    def refuses(self, cause: str, remedy: str, *args: str, **options: Any) -> None:
        before = self.snapshot()
        done = self.attempt(*args, **options)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertTrue(done.stderr.startswith("error: "), done.stderr)
        self.assertIn(cause, done.stderr)
        self.assertIn(remedy, done.stderr.splitlines()[-1])
        self.assertEqual(self.snapshot(), before)

    def snapshot(self) -> dict[Path, object]:
        return {
            path: (path.lstat().st_ino, path.is_file() and path.read_bytes())
            for path in self.work.rglob("*")
        }

    def loaded(self) -> Any:
        done = self.start("python3", "-c", LOAD)
        self.assertEqual(done.returncode, 0, done.stderr)
        return json.loads(done.stdout.splitlines()[-1])

    def batch_size(self, key: str) -> Any:
        return self.loaded()[key]["gpu_batch_size"]["llama2-70b"]

    def test_registers_the_gpus(self) -> None:
        self.assertIn(f"Wrote the system {NAME} to code/", self.prepare())
        fields = json.loads(self.systems.read_text())[NAME]["data"]["fields"]
        self.assertEqual(fields["extras"], {})
        dla, gpu = fields["accelerators"]["data"]
        self.assertEqual((dla["key.name"], dla["value"]), ("DLA", []))
        self.assertEqual(
            [each["data"]["fields"] for each in gpu["value"]],
            [{"pci_id": "0x233B10DE"}] * 8,
        )

    def test_configures_both_accuracies(self) -> None:
        self.assertIn("batch size 2048) in configs/", self.prepare())
        configs = self.loaded()
        self.assertEqual(list(configs), [f"{NAME} 99", f"{NAME} 99.9"])
        for config in configs.values():
            self.assertEqual(config["gpu_batch_size"], {"llama2-70b": 2048})
            self.assertEqual(config["offline_expected_qps"], 115.2)
            self.assertEqual(config["trtllm_build_flags"]["tensor_parallelism"], 1)
            self.assertEqual(config["trtllm_build_flags"]["pipeline_parallelism"], 1)
            self.assertIsNone(config["vboost_slider"])

    def test_links_what_the_harness_runs(self) -> None:
        put(self.root / "site/examples/__init__.py")
        self.prepare()
        inference = self.work / "build/inference"
        self.assertEqual(inference.resolve(), self.root / "inference")
        self.assertTrue((self.trtllm / "tensorrt_llm/commands/build.py").is_file())
        module = "examples.quantization.quantize"
        done = self.start("python3", "-m", module, cwd=self.trtllm)
        self.assertEqual(done.stdout, "quantized\n", done.stderr)

    def test_second_run_changes_nothing(self) -> None:
        self.prepare()
        before = self.snapshot()
        self.assertNotRegex(self.prepare(), "Wrote|Linked|your own")
        self.assertEqual(self.snapshot(), before)

    def test_follows_a_package_that_moved(self) -> None:
        self.prepare()
        self.env["PYTHONPATH"] = str((self.root / "site").rename(self.root / "new"))
        self.prepare()
        self.assertTrue((self.trtllm / "tensorrt_llm/commands/build.py").is_file())

    def test_batch_size(self) -> None:
        self.show({"name": "NVIDIA H100 NVL", "memory.total": "95830"})
        self.prepare()
        self.assertEqual(self.batch_size("H100_NVLx1 99"), 768)
        self.prepare("--batch-size=100")
        self.assertEqual(self.batch_size("H100_NVLx1 99.9"), 100)
        for bad in ("0", "-1", "many"):
            self.assertEqual(self.attempt(f"--batch-size={bad}").returncode, 2)

    def test_two_machines_share_a_folder(self) -> None:
        self.prepare("--batch-size=100")
        self.show({})
        self.prepare()
        self.assertEqual(self.batch_size(f"{NAME} 99"), 100)
        self.assertEqual(self.batch_size("H200_NVLx1 99"), 2048)

    def test_drops_the_configuration_of_a_deleted_system(self) -> None:
        self.prepare()
        self.systems.unlink()
        self.show({})
        self.prepare()
        self.assertEqual(list(self.loaded()), ["H200_NVLx1 99", "H200_NVLx1 99.9"])

    def test_built_in_system(self) -> None:
        self.show(*[{"pci.device_id": "0x233510DE"}] * 2)
        self.assertIn("--config_suffix=prepared", self.prepare())
        self.assertFalse(self.systems.exists())
        self.assertEqual(self.batch_size("H200_SXMx2 99 prepared"), 2048)

    def test_keeps_own_entries_in_any_form(self) -> None:
        own = {"Mine": own_system("0x1", 1)}
        for bom in (b"", codecs.BOM_UTF8):
            for newline in (b"\n", b"\r\n"):
                with self.subTest(bom=bom, newline=newline):
                    systems = json.dumps(own, indent=4).encode()
                    config = OWN_CONFIG.format("Mine").rstrip().encode()
                    config = bom + config.replace(b"\n", newline)
                    put(self.systems, bom + systems.replace(b"\n", newline))
                    put(self.configs, config)
                    self.prepare()
                    self.prepare("--batch-size=5")
                    written = json.loads(self.systems.read_text())
                    self.assertEqual(list(written), ["Mine", NAME])
                    self.assertEqual(written["Mine"], own["Mine"])
                    self.assertTrue(self.configs.read_bytes().startswith(config))
                    self.assertEqual(self.loaded()["Mine 99"]["gpu_batch_size"], 7)
                    self.assertEqual(self.batch_size(f"{NAME} 99"), 5)
                    for data in (self.systems.read_bytes(), self.configs.read_bytes()):
                        self.assertEqual(data.count(b"\n"), data.count(newline))

    def test_keeps_a_file_in_another_encoding(self) -> None:
        config = "# coding: latin-1\n# Größe\n".encode("latin-1")
        put(self.configs, config)
        self.prepare()
        self.assertTrue(self.configs.read_bytes().startswith(config))

    def test_keeps_a_files_mode_and_link(self) -> None:
        put(self.root / "elsewhere.py")
        (self.root / "elsewhere.py").chmod(0o640)
        self.configs.symlink_to(self.root / "elsewhere.py")
        self.prepare()
        self.assertTrue(self.configs.is_symlink())
        self.assertEqual(self.configs.stat().st_mode & 0o777, 0o640)
        self.assertIn(f"{NAME} 99", self.loaded())

    def test_configures_an_own_system_that_matches(self) -> None:
        systems = json.dumps({"Mine": own_system("0x233B10DE", 8)})
        put(self.systems, systems)
        put(self.configs, "# KnownSystem.Mine comes later\n")
        self.prepare()
        self.assertEqual(self.systems.read_text(), systems)
        self.assertEqual(self.batch_size("Mine 99"), 2048)

    def test_avoids_a_name_that_is_taken(self) -> None:
        put(self.systems, json.dumps({NAME: own_system("0x1", 8)}))
        self.prepare()
        self.assertEqual(json.loads(self.systems.read_text())[NAME]["data"][0], "0x1")
        self.assertIn(f"{NAME}_2 99", self.loaded())

    def test_own_configuration_replaces_the_generated_one(self) -> None:
        self.prepare()
        put(self.configs, self.configs.read_bytes() + OWN_CONFIG.format(NAME).encode())
        self.assertIn("Kept your own configuration", self.prepare())
        self.assertEqual(self.configs.read_bytes(), OWN_CONFIG.format(NAME).encode())
        self.refuses("would not apply", "gpu_batch_size", "--batch-size=5")

    def test_generated_configuration_can_be_taken_over(self) -> None:
        self.prepare("--batch-size=5")
        lines = self.configs.read_text().splitlines(keepends=True)
        put(self.configs, "".join(lines[1:-1]))
        self.assertIn("Kept your own configuration", self.prepare())
        self.assertEqual(self.batch_size(f"{NAME} 99"), 5)

    def test_own_class_builds_on_the_generated_one(self) -> None:
        self.prepare()
        own = f"class Own(Prepared_{NAME}):\n    system = KnownSystem.{NAME}\n"
        put(self.configs, self.configs.read_text() + own)
        self.prepare("--batch-size=5")
        self.assertTrue(self.configs.read_text().endswith(own))
        self.assertEqual(self.batch_size(f"{NAME} 99"), 5)

    def test_keeps_own_trees(self) -> None:
        inference = self.work / "build/inference"
        for folder, link in ((inference, self.trtllm), (self.trtllm, inference)):
            with self.subTest(folder=folder.name):
                put(folder / "mine")
                link.symlink_to("not mounted")
                output = self.prepare()
                self.assertEqual(os.listdir(folder), ["mine"])
                self.assertEqual(os.readlink(link), "not mounted")
                self.assertIn("Kept your own build/TRTLLM", output)
                self.assertIn("warning: build/inference has no mlperf.conf", output)
                shutil.rmtree(self.work / "build")

    def test_a_gpus_name_stays_text(self) -> None:
        names = {'9 "x", {y}\\ #é': "GPU_9_x_yx1", "": "GPU_x1"}
        for number, (name, system) in enumerate(names.items()):
            self.show({"name": name, "pci.device_id": f"0x{number}"})
            self.prepare()
            self.assertIn(f"{system} 99", self.loaded())

    def test_no_gpu(self) -> None:
        self.show()
        self.refuses("No devices were found", "mlimg run --gpu")
        put(self.root / "bin/nvidia-smi", "#!/bin/sh\n")
        self.refuses("lists none", "mlimg run --gpu")
        (self.root / "bin/nvidia-smi").unlink()
        self.refuses("no GPU", "mlimg run --gpu")

    def test_unfit_gpus(self) -> None:
        for gpus, cause, remedy in (
            ([{"memory.total": "81559"}], "has 80 GiB", "two GPUs"),
            ([{"compute_cap": "10.0"}], "Hopper", "Build the image"),
            ([{}, {"pci.device_id": "0x1"}], "several kinds", "one kind"),
            ([{"mig.mode.current": "Enabled"}], "MIG mode", "Turn MIG off"),
            ([{"memory.total": "[N/A]"}], "[N/A]", "nvidia-smi"),
        ):
            with self.subTest(cause):
                self.show(*gpus)
                self.refuses(cause, remedy)

    def test_variables_that_would_mislead_the_harness(self) -> None:
        self.env["CUDA_VISIBLE_DEVICES"] = "0,1"
        self.refuses("8 GPUs and CUDA 2", "Unset CUDA_VISIBLE_DEVICES")
        self.env["MLPINF_CUSTOM_DEFINITION_PATH"] = "/elsewhere"
        self.refuses("MLPINF_CUSTOM_DEFINITION_PATH", "Unset")

    def test_wrong_folder(self) -> None:
        self.refuses("is not the harness's folder", "closed/NVIDIA", cwd=self.root)
        put(self.work / "VERSION", "v4.1")
        self.refuses("v4.1", "inference_results_v5.0")
        shutil.rmtree(self.work / "configs")
        put(self.work / "code/llmlib/__init__.py")
        self.refuses("v5.1", "inference_results_v5.0")

    def test_wrong_image(self) -> None:
        put(self.systems.with_name("system_list.py"), "import not_installed")
        self.refuses("No module named 'not_installed'", "llama2-70b image")
        shutil.rmtree(self.root / "quantization")
        self.refuses("quantize.py is missing", "llama2-70b image")

    def test_broken_systems(self) -> None:
        for content in (b"", b'{"a": ', b"[]", b'{"a": 1}', b"\xff"):
            with self.subTest(content):
                put(self.systems, content)
                self.refuses("custom_list.json", "Correct it")

    def test_broken_configs(self) -> None:
        self.prepare()
        text = self.configs.read_text()
        put(self.configs, text + "class")
        self.refuses(f"line {len(text.splitlines()) + 1}", "Correct it")
        put(self.configs, text.partition("\n")[2])
        self.refuses("without its pair", "Delete that line")

    def test_folder_that_cannot_be_written(self) -> None:
        self.root.chmod(0o755)
        self.work.chmod(0o555)
        self.addCleanup(self.work.chmod, 0o755)
        options = {}
        if os.getuid() == 0:
            # Root may write anywhere, and others may not reach root's Python.
            options["user"] = 65534
            (self.root / "bin/python3").unlink()
            self.env["PATH"] += os.pathsep + os.defpath
            if not shutil.which("python3", path=os.defpath):
                self.skipTest("the system has no Python of its own")
        self.refuses("cannot write to", "--user host", **options)

    def test_full_disk_leaves_the_old_file(self) -> None:
        def limit() -> None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

        put(self.systems, json.dumps({"Mine": own_system("0x1", 1)}))
        self.refuses("too large", "free space", preexec_fn=limit)


if __name__ == "__main__":
    unittest.main()
