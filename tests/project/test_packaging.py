"""The wheel, and the messages for an install that cannot work."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import paddle
import pytest

import paddle_moe_ext as ext
from build_support.toolchain import ROOT
from paddle_moe_ext import _paddle_device, install_check
from support.runners import run_python
from support.stand_ins import UV
from support.tools import require

PACKAGE = Path(ext.__file__).parent


def load_library(folder, record):
    """Runs a copy of the module that loads the library, beside this record of a build."""
    if record:
        (folder / "_build.json").write_text(json.dumps(record))
    module = {"__package__": ext.__name__, "__file__": folder / "_library.py"}
    exec((PACKAGE / "_library.py").read_text(), module)


def test_unbuilt_checkout_says_how_to_build(tmp_path):
    with pytest.raises(ImportError, match=r"source checkout .*pip install \."):
        load_library(tmp_path, None)


@pytest.mark.parametrize("key", ["paddle_version", "paddle_commit", "paddle_device"])
def test_library_for_another_paddle_says_how_to_rebuild(tmp_path, key):
    record = ext.build_info() | {key: "1.2.3"}
    with pytest.raises(ImportError, match=r"was built for .* Rebuild it: pip"):
        load_library(tmp_path, record)


def test_two_paddles_are_named_by_the_import_and_the_command(monkeypatch, tmp_path, capsys):
    assert _paddle_device.overlay_notice() == ""
    for name in "paddlepaddle-3.3.1", "paddlepaddle_gpu-2.6.2":
        (tmp_path / f"{name}.dist-info").mkdir()
    monkeypatch.setattr(paddle, "__file__", str(tmp_path / "paddle/__init__.py"))
    remedy = "pip uninstall paddlepaddle paddlepaddle-gpu"
    with pytest.warns(UserWarning, match=remedy), pytest.raises(ImportError, match="built for"):
        load_library(tmp_path, ext.build_info() | {"paddle_version": "1.2.3"})
    monkeypatch.setattr(install_check, "ERNIE_21B", (8, 2, 4))
    install_check.main([])
    assert remedy in capsys.readouterr().out


@pytest.mark.parametrize(
    "claims, plug_ins, device, unserved",
    [
        ([], [], "cpu", None),
        (["cuda"], [], "cuda", None),
        (["cuda", "rocm"], [], "rocm", "rocm"),
        (["xpu"], [], "xpu", "xpu"),
        ([], ["npu"], "cpu", "npu"),
    ],
)
def test_install_check_names_a_device_without_kernels(
    monkeypatch, capsys, claims, plug_ins, device, unserved
):
    monkeypatch.setattr(install_check, "ERNIE_21B", (8, 2, 4))
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: int(device == "rocm"))
    described = SimpleNamespace(
        __file__=paddle.__file__,
        **{
            f"is_compiled_with_{name}": partial(claims.count, name)
            for name in ("cuda", "rocm", "xpu")
        },
        device=SimpleNamespace(is_compiled_with_ipu=bool, get_all_custom_device_type=plug_ins.copy),
    )
    monkeypatch.setattr(_paddle_device, "paddle", described)
    before = paddle.get_device()
    install_check.main([])
    paddle.set_device(before)
    printed = capsys.readouterr().out
    assert _paddle_device.paddle_device() == device
    assert re.findall(r"no kernels for this Paddle's (\w+)", printed) == [unserved] * bool(unserved)
    assert "on cpu" in printed and "exactly" in printed


@pytest.mark.slow
def test_wheel_from_the_sdist_runs_in_an_empty_environment(tmp_path):
    require(UV and importlib.util.find_spec("pyproject_hooks"), "uv and the build package")
    ignored = shutil.ignore_patterns(".*", "build", "*.so", "_build.json", "*.egg-info")
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)
    run_python("-m", "build", "--installer=uv", "--outdir", tmp_path, checkout, timeout=1200)
    shutil.rmtree(checkout)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    modules = [str(path.relative_to(ROOT)) for path in ROOT.glob("paddle_moe_ext/**/*.py")]
    others = [f"paddle_moe_ext/{name}" for name in ("_C.so", "_build.json", "py.typed")]
    assert sorted(n for n in names if ".dist-info/" not in n) == sorted(modules + others)

    hidden = "OMP_NUM_THREADS", "PYTHONPATH"
    environment = {k: v for k, v in os.environ.items() if k not in hidden}
    for command in (
        [UV, "venv", "--python", sys.executable, "env"],
        [UV, "pip", "install", "--python", "env", wheel],
        ["env/bin/paddle-moe-ext"],
    ):
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "exactly" in printed


def test_the_installed_paddle_is_the_only_one_and_is_pinned_if_it_is_for_the_cpu():
    (name,) = set(metadata.packages_distributions()["paddle"])
    package = metadata.distribution("paddle-moe-ext")
    pins = [entry for entry in package.requires if entry.startswith("paddlepaddle")]
    assert pins == [f"{name}=={metadata.version(name)}"] * (name == "paddlepaddle")
