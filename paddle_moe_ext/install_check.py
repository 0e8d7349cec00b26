"""The `paddle-moe-ext` command: shows the build, then verifies and times the main operator."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from . import build_info, moe_combine_no_weight
from ._paddle_device import overlay_notice, paddle_device, unserved_notice
from .self_check import runner

Combine = Callable[[paddle.Tensor, paddle.Tensor], paddle.Tensor]

ERNIE_21B = (8192, 6, 2560)

PLAIN_PADDLE: dict[str, Combine] = {
    "indexing": lambda x, index: x[index].sum(1),
    "gather": lambda x, index: paddle.gather(x, index.flatten()).reshape([*index.shape, -1]).sum(1),
    "embedding": lambda x, index: paddle.nn.functional.embedding(index, x).sum(1),
}


class _Upstream(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, y: paddle.Tensor, get_dy: Callable[[], paddle.Tensor]) -> paddle.Tensor:
        ctx.get_dy = get_dy
        return paddle.zeros([])

    @staticmethod
    def backward(ctx: Any, _: paddle.Tensor) -> paddle.Tensor:
        return ctx.get_dy()


def gradients(
    y: paddle.Tensor, inputs: list[paddle.Tensor], dy: paddle.Tensor
) -> list[paddle.Tensor]:
    """paddle.grad(y, inputs, dy) without its copy of dy, which no model's backward pass makes."""
    return list(paddle.grad(_Upstream.apply(y, lambda: dy), inputs))


def _now() -> float:
    if paddle.get_device() != "cpu":
        paddle.device.synchronize()
    return time.perf_counter()


def _step(
    combine: Combine, x: paddle.Tensor, index: paddle.Tensor, dy: paddle.Tensor
) -> tuple[paddle.Tensor, paddle.Tensor, tuple[float, float]]:
    """y, dx, and the seconds that each took."""
    start = _now()
    y = combine(x, index)
    middle = _now()
    (dx,) = gradients(y, [x], dy)
    return y, dx, (middle - start, _now() - middle)


def _matches_numpy(x: paddle.Tensor, index: paddle.Tensor, dy: paddle.Tensor) -> bool:
    y, dx = (result.numpy() for result in _step(moe_combine_no_weight, x, index, dy)[:2])
    rows, gradient = x.numpy(), dy.numpy()
    expected = np.zeros_like(gradient)
    for column in index.numpy().T:
        expected += rows[column]
        if not np.array_equal(dx[column], gradient):  # the index is a permutation
            return False
    return np.array_equal(y, expected)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="paddle-moe-ext", description=__doc__)
    parser.add_argument(
        "--all",
        action="store_true",
        help="instead, check every operator on this machine's GPU or CPU, forward and backward",
    )
    options = parser.parse_args(arguments)
    for key, value in build_info().items():
        text = ", ".join(value) if isinstance(value, list) else value
        print(f"{key.replace('_', ' '):20}{text or 'none'}")
    on_gpu = paddle_device() == "cuda" and paddle.device.cuda.device_count() > 0
    unseen = "Paddle sees no GPU, so only the CPU is checked." * (paddle_device() == "cuda")
    for notice in filter(None, [overlay_notice(), unserved_notice(), "" if on_gpu else unseen]):
        print(f"\n{notice}")

    device = "gpu" if on_gpu else "cpu"
    if not options.all:
        _check_and_time_main_operator(device)
    elif not runner.run(device):
        raise SystemExit(1)


def _check_and_time_main_operator(device: str) -> None:
    on_gpu = device == "gpu"
    paddle.set_device(device)
    tokens, k, hidden = ERNIE_21B
    print(f"\nmoe_combine_no_weight on {paddle.get_device()}: float32, ", end="")
    print(f"S={tokens}, k={k}, H={hidden}", flush=True)
    rng = np.random.default_rng(0)
    x = paddle.to_tensor(rng.random((tokens * k, hidden), np.float32), stop_gradient=False)
    index = paddle.to_tensor(rng.permutation(tokens * k).reshape(tokens, k))
    dy = paddle.to_tensor(rng.random((tokens, hidden), np.float32))
    if not _matches_numpy(x, index, dy):
        raise SystemExit("FAILED: the results differ from NumPy's")
    print("forward and backward equal NumPy's results exactly\n", flush=True)

    def seconds(combine: Combine, runs: int) -> list[float]:
        times = [_step(combine, x, index, dy)[2] for _ in range(runs)]
        return [statistics.median(column) for column in zip(*times, strict=True)]

    ours = seconds(moe_combine_no_weight, 7)
    plain = {name: seconds(combine, 7 if on_gpu else 1) for name, combine in PLAIN_PADDLE.items()}
    best = min(plain, key=lambda name: sum(plain[name]))
    gigabytes = tokens * (k + 1) * hidden * 4 / 1e9
    print(f"{'':26}{'forward':>23}{'backward':>23}")
    for name, times in (("paddle_moe_ext", ours), (f"plain Paddle ({best})", plain[best])):
        print(f"{name:26}" + "".join(f"{t * 1e3:8.2f} ms{gigabytes / t:7.1f} GB/s" for t in times))
    print(f"\n{sum(plain[best]) / sum(ours):.1f}x the speed of the best plain-Paddle expression")
