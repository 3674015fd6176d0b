"""The probe, against stand-ins for torch builds, NVIDIA's library and DeepSpeed."""

import os
import subprocess
import sys

import pytest

from dsdebug.errors import UserError
from dsdebug.launch.machine import Devices, probe_devices

CUDA_BUILD = "cuda: Optional[str] = '12.4'\nhip: Optional[str] = None\n"
ROCM_BUILD = "cuda = None\nhip = '6.0'\n"
CPU_BUILD = "cuda: Optional[str] = None\n"
NVML = """
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return 0; }
"""
SEVEN_DEVICES = """
import atexit, types
print("noise", end="")
atexit.register(print, "more noise")
def get_accelerator():
    return types.SimpleNamespace(device_name=lambda: "asked", device_count=lambda: 7)
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(compiler, input=NVML, text=True, check=True)
    return str(folder)


def environment(folder, torch_build, deepspeed=SEVEN_DEVICES):
    files = {
        "torch/__init__.py": "raise SystemExit('imported torch')",
        "torch/version.py": torch_build,
        "deepspeed/__init__.py": "",
        "deepspeed/accelerator.py": deepspeed,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return {"PYTHONPATH": str(folder), "LOCAL_SIZE": "2"}


@pytest.mark.parametrize(
    ("build", "variables", "expected"),
    [
        (CUDA_BUILD, {}, Devices("cuda", 4)),
        (CUDA_BUILD, {"CUDA_VISIBLE_DEVICES": ""}, Devices("cpu", 2)),
        (CUDA_BUILD, {"DS_ACCELERATOR": "cpu"}, Devices("cpu", 2)),
        (CPU_BUILD, {}, Devices("cpu", 2)),
        (ROCM_BUILD, {}, Devices("asked", 7)),
        (CUDA_BUILD, {"DS_ACCELERATOR": "hpu"}, Devices("asked", 7)),
    ],
)
def test_deepspeed_is_asked_only_when_the_driver_cannot_tell(tmp_path, driver, build, variables, expected):
    environ = {**environment(tmp_path, build), "LD_LIBRARY_PATH": driver, **variables}
    assert probe_devices(sys.executable, environ) == expected


def test_a_vendors_package_means_asking_deepspeed(tmp_path):
    (tmp_path / "torch_npu.py").write_text("")
    assert probe_devices(sys.executable, environment(tmp_path, CPU_BUILD)) == Devices("asked", 7)


def test_a_probe_that_fails_says_why(tmp_path):
    environ = environment(tmp_path, ROCM_BUILD, "raise OSError('no driver')")
    with pytest.raises(UserError, match=r"cannot count the devices \(OSError: no driver\).*--num_gpus"):
        probe_devices(sys.executable, environ)


def test_a_probe_that_hangs_is_ended(tmp_path):
    environ = environment(tmp_path, ROCM_BUILD, "import signal; signal.pause()")
    with pytest.raises(UserError, match=r"took more than 0\.3 s"):
        probe_devices(sys.executable, environ, seconds=0.3)


@pytest.mark.deepspeed
def test_the_quick_answer_is_deepspeeds_own():
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    expected = Devices(accelerator.device_name(), accelerator.device_count())
    assert probe_devices(sys.executable, os.environ) == expected
