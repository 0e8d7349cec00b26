"""What kind of Paddle is installed. The build runs this file too, without the package."""

from pathlib import Path

import paddle


def paddle_device() -> str:
    """What the installed Paddle was compiled for: cpu, cuda, rocm, xpu or ipu.

    A custom device is a plug-in to the CPU build, and can come and go without a rebuild.
    """
    if paddle.is_compiled_with_rocm():  # first, as ROCm builds also claim CUDA
        return "rocm"
    if paddle.is_compiled_with_cuda():
        return "cuda"
    if paddle.is_compiled_with_xpu():
        return "xpu"
    return "ipu" if paddle.device.is_compiled_with_ipu() else "cpu"


def unserved_devices() -> list[str]:
    """The devices of this Paddle, plug-ins included, that this package has no kernels for."""
    devices = [paddle_device(), *(paddle.device.get_all_custom_device_type() or [])]
    return [device for device in devices if device not in ("cpu", "cuda")]


def unserved_notice() -> str:
    """What to tell the user about unserved_devices(); empty if there are none."""
    devices = " or ".join(unserved_devices())
    return devices and (
        f"paddle_moe_ext has no kernels for this Paddle's {devices} device. "
        "Its operators take CPU tensors only."
    )


def overlay_notice() -> str:
    """What to tell a user who has several distributions of Paddle; empty if there is one."""
    records = sorted(Path(paddle.__file__).parents[1].glob("paddlepaddle*.dist-info"))
    if len(records) < 2:
        return ""
    names = [record.name.partition("-")[0].replace("_", "-") for record in records]
    return (
        f"{' and '.join(names)} are installed together, and have overwritten each other's files. "
        f"Run `pip uninstall {' '.join(names)}`, install the one that you want, and then rebuild "
        "paddle-moe-ext."
    )
