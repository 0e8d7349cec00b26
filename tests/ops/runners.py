"""Runs an operator forward and backward in each of Paddle's modes, on NumPy arrays."""

import os
import subprocess
import sys
import tempfile

import numpy as np
import paddle
import pytest

import paddle_moe_ext as ext
from reference import dtype_of

PADDLE_3 = int(paddle.version.major) >= 3
needs_paddle_3 = pytest.mark.skipif(not PADDLE_3, reason="needs Paddle 3")

STATIC_MODES = ["sot", "full_graph", "program"]
MODES = ["dygraph", *STATIC_MODES]


def to_tensor(array, trainable=False):
    if not isinstance(array, np.ndarray):
        return array
    return paddle.to_tensor(array, stop_gradient=not trainable)


def run(mode, function, arguments, trainable=(), output_gradients=()):
    """Returns the outputs, and the gradients of the `trainable` positions among the arguments.

    `output_gradients` belong to the first outputs. Except in SOT, static sizes are all dynamic.
    """
    positions = [i for i, value in enumerate(arguments) if isinstance(value, np.ndarray)]
    arrays = [arguments[i] for i in positions]
    wanted = [positions.index(i) for i in trainable]

    def call(*tensors):
        given = dict(zip(positions, tensors, strict=True))
        outputs = function(*(given.get(i, value) for i, value in enumerate(arguments)))
        return list(outputs) if isinstance(outputs, tuple) else [outputs]

    if mode == "program":
        return _run_program(call, arrays, wanted, output_gradients)
    tensors = [to_tensor(array, i in wanted) for i, array in enumerate(arrays)]
    if mode == "dygraph":
        outputs = call(*tensors)
    else:
        outputs = _to_static(mode, function, arguments, positions, trainable)(tensors)
    if wanted:
        seeds = [to_tensor(gradient) for gradient in output_gradients]
        paddle.autograd.backward(outputs[: len(seeds)], seeds)
    return [t.numpy() for t in outputs], [tensors[i].grad.numpy() for i in wanted]


def _to_static(mode, function, arguments, positions, trainable):
    constants = [None if i in positions else value for i, value in enumerate(arguments)]

    def model(tensors):
        values = list(constants)
        for i in range(len(positions)):
            values[positions[i]] = tensors[i]
        outputs = function(*values)
        return list(outputs) if isinstance(outputs, tuple) else [outputs]

    if mode == "sot":
        paddle.jit.sot.opcode_translator.executor.executor_cache.OpcodeExecutorCache().clear()
        return paddle.jit.to_static(model, full_graph=False)
    specs = [
        paddle.static.InputSpec(
            [None] * arguments[i].ndim, dtype_of(arguments[i]), stop_gradient=i not in trainable
        )
        for i in positions
    ]
    return paddle.jit.to_static(model, input_spec=[specs], full_graph=True)


def _run_program(call, arrays, wanted, output_gradients):
    feed = {f"input{i}": array for i, array in enumerate([*arrays, *output_gradients])}
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            data = [paddle.static.data(name, [-1] * a.ndim, dtype_of(a)) for name, a in feed.items()]
            for i in wanted:
                data[i].stop_gradient = False
            outputs, seeds, gradients = call(*data[: len(arrays)]), data[len(arrays) :], []
            if wanted:
                targets = outputs[: len(seeds)]
                gradients = paddle.static.gradients(targets, [data[i] for i in wanted], seeds)
            results = paddle.static.Executor().run(feed=feed, fetch_list=outputs + gradients)
    finally:
        paddle.disable_static()
    return results[: len(outputs)], results[len(outputs) :]


def check_combine(case, mode="dygraph"):
    if case.weighted:
        call = ext.moe_combine, (case.x, case.weight, case.index), (0, 1)
    else:
        call = ext.moe_combine_no_weight, (case.x, case.weight, case.index, case.epsilon), (0,)
    outputs, gradients = run(mode, *call, [case.dy])
    case.check(*outputs, *gradients)


def dispatch_of(case):
    return ext.moe_gate_dispatch_partial_nosoftmaxtopk if case.partial else ext.moe_gate_dispatch


def check_dispatch(case, mode="dygraph"):
    case.check(*run(mode, dispatch_of(case), case.arguments, (0, 1), case.output_gradients()))


def run_python(*arguments, timeout=300, **variables):
    """In a fresh process, away from the checkout. Returns what it printed."""
    # Importing Paddle has put OMP_NUM_THREADS=1 into this process's environment.
    hidden = ("OMP_NUM_THREADS", "STRICT_MODE")
    environment = {k: v for k, v in os.environ.items() if k not in hidden} | variables
    with tempfile.TemporaryDirectory() as directory:
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=environment,
            cwd=directory,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    if result.returncode != 0:
        raise RuntimeError(f"exit status {result.returncode}\n{result.stdout}{result.stderr}")
    return result.stdout
