"""Every public operator, with sample inputs and its twin in plain Paddle.

Each module here has ROWS, and tests/ops/test_conformance*.py run them through Paddle's modes.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import paddle


@dataclass
class Row:
    name: str
    operator: Callable  # the public function
    inputs: dict  # name -> array; the float32 ones are tried as trainable
    call: Callable  # takes those as tensors, in order, and returns a tensor or a sequence of them
    twin: Callable  # the same in plain Paddle; it only ever runs in dygraph, on float32
    # Inputs that backward must not keep, each with the trainable inputs that excuse keeping it.
    frees: dict = field(default_factory=dict)
    # Sets of inputs that may together be 16-bit while the others are float32.
    dtype_groups: list = field(default_factory=list)
    second_order: bool = True  # or it must raise
    needs_paddle_3: bool = False
    plain_backward: bool = False  # made of Paddle's own ops, with their orders and their errors

    def __str__(self):
        return self.name

    @property
    def floats(self):
        return [name for name, array in self.inputs.items() if array.dtype == np.float32]


def quarters(seed, *shape):
    """Exact in every float dtype; of both signs, and never 0."""
    values = np.array([-6, -5, -3, -2, -1, 1, 2, 3, 5, 7], np.float32) / 4
    return np.random.default_rng(seed).choice(values, shape)


def selector(index, size):
    """[..., size]: 1 at each index; all 0 for -1. Unlike gather, matmul has every order."""
    return paddle.to_tensor((np.asarray(index)[..., None] == np.arange(size)).astype(np.float32))


def all_rows():
    modules = pkgutil.iter_modules(__path__, f"{__name__}.")
    return [row for module in modules for row in importlib.import_module(module.name).ROWS]
