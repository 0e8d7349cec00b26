"""moe_grouped_matmul through Paddle. The portable path, and float64, use Paddle's own matmul for
large groups, which is the code that a GPU runs."""

import platform

import numpy as np
import paddle
import pytest

import paddle_moe_ext as ext
from paddle_moe_ext import moe_grouped_matmul
from support import runners
from support.matmul_cases import FEW_ROWS, MANY_ROWS, MatmulCase
from support.reference import FLOATS, assert_same_bits


def run(case, mode="dygraph"):
    """y, and the gradients of the rows, the weight and any bias, stacked."""
    x, weight, bias, dy = case.arrays
    parameters = [array for array in (case.turned(weight), bias) if array is not None]
    if case.listed:
        parameters = [item for array in parameters for item in array]
    listed, per_input = case.listed, len(weight) if case.listed else 1

    def function(counts, x, *items):
        weight, bias = items[:per_input], items[per_input:]
        if case.transposed:
            weight = [w.transpose([1, 0] if listed else [0, 2, 1]) for w in weight]
        if listed:
            return moe_grouped_matmul(x, weight, counts, bias or None)
        return moe_grouped_matmul(x, weight[0], counts, *bias)

    arguments = [np.array(case.counts, np.int64), x, *parameters]
    (y,), (dx, *rest) = runners.run(mode, function, arguments, range(1, len(arguments)), [dy])
    if case.listed:
        rest = [np.stack(rest[i : i + per_input]) for i in range(0, len(rest), per_input)]
    return y, dx, case.turned(rest[0]), *rest[1:]


def check(case, mode="dygraph"):
    print(case)
    y, *gradients = run(case, mode)
    case.check(y)
    case.check_gradients(*gradients)


@pytest.mark.parametrize("dtype", FLOATS)
def test_against_numpy(path, dtype):
    for case in FEW_ROWS + MANY_ROWS:
        if case.dtype == dtype:
            check(case)


@pytest.mark.parametrize("mode", runners.STATIC_MODES)
def test_lists_with_biases_in_a_graph(device, mode):
    check(MatmulCase("float32", [20, 0, 1], 5, 7, spare_rows=1, biased=True, listed=True), mode)


@pytest.mark.parametrize("mode", ["dygraph", "full_graph", "program"])
def test_a_frozen_item_that_was_computed_from_a_trainable_one(device, mode):
    def function(rows, weight, counts):
        frozen = weight * 2
        frozen.stop_gradient = True
        return moe_grouped_matmul(rows, [weight, frozen], counts)

    arguments = np.float32([[1], [2]]), np.float32([[3]]), np.array([1, 1])
    (y,), (dweight,) = runners.run(mode, function, arguments, [1], [np.float32([[5], [7]])])
    assert (y.tolist(), dweight.tolist()) == ([[3], [12]], [[5]])


def test_known_values(path):
    rows = paddle.to_tensor([[1.0], [2.0], [np.nan]], stop_gradient=False)
    weight = paddle.to_tensor([[[3.0]], [[5.0]]], stop_gradient=False)
    assert moe_grouped_matmul(rows, weight, paddle.to_tensor([1, 1])).tolist() == [[3], [10], [0]]
    y = moe_grouped_matmul(rows, weight, paddle.to_tensor([2, 0]))
    y.backward(paddle.to_tensor([[3.0], [4.0], [np.nan]]))
    assert weight.grad.flatten().tolist() == [11, 0]
    assert rows.grad.flatten().tolist() == [9, 12, 0]


def test_a_list_is_not_copied():
    weights = [paddle.to_tensor(np.float32([[i]]), stop_gradient=False) for i in (3, 5)]
    kept = []
    with paddle.autograd.saved_tensors_hooks(lambda t: (kept.append(t), t)[1], lambda t: t):
        moe_grouped_matmul(paddle.ones([2, 1]), weights, paddle.to_tensor([1, 1]))
    assert {w.data_ptr() for w in weights} <= {t.data_ptr() for t in kept}


def test_strided_views(device):
    case = MatmulCase("float32", [20, 2], 6, 5)
    x, weight, *_ = case.arrays
    x = paddle.to_tensor(x.T.copy()).T
    transposed = paddle.to_tensor(weight.transpose(0, 2, 1).copy())
    counts = paddle.to_tensor(case.counts)
    case.check(moe_grouped_matmul(x, transposed.transpose([0, 2, 1]), counts).numpy())
    case.check(moe_grouped_matmul(x, [transposed[0].T, transposed[1].T], counts).numpy())


@pytest.mark.parametrize("listed", [False, True])
def test_a_transposed_view_is_not_copied_and_stays_a_view(listed):
    stored = [paddle.to_tensor(np.ones((5, 6), np.float32), stop_gradient=False) for _ in range(2)]
    stored = stored if listed else [paddle.stack(stored)]
    views = [matrix.transpose([1, 0] if listed else [0, 2, 1]) for matrix in stored]
    kept = []
    with paddle.autograd.saved_tensors_hooks(lambda t: (kept.append(t), t)[1], lambda t: t):
        moe_grouped_matmul(ones(2, 6), views if listed else views[0], paddle.to_tensor([1, 1]))
    assert {matrix.data_ptr() for matrix in stored} <= {t.data_ptr() for t in kept}
    assert not any(view.is_contiguous() for view in views)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_bits_do_not_depend_on_threads(dtype):
    case = MatmulCase(dtype, [260, 1, 0, 33], 520, 530, biased=True)
    results = []
    for threads in (1, 3):
        ext.set_num_threads(threads)
        results.append(run(case))
    for one, three in zip(*results, strict=True):
        assert_same_bits(one, three)


FROZEN_GRADIENTS = """
import resource, paddle, paddle_moe_ext as ext
rows, counts = paddle.ones([2, 2048]), paddle.to_tensor([1] * 2 + [0] * 62)
frozen, trained = paddle.ones([2048, 2048]), paddle.ones([2048, 2048])
trained.stop_gradient = False
y = ext.moe_grouped_matmul(rows, [trained] + [frozen] * 63, counts)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
y.sum().backward()
assert trained.grad.mean().item() == 1 and frozen.grad is None
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""


@pytest.mark.slow
def test_frozen_experts_get_no_gradient():
    """All 64 gradients would take 1024 MiB."""
    assert (
        int(runners.run_python("-c", FROZEN_GRADIENTS, CUDA_VISIBLE_DEVICES="").split()[-1]) < 200
    )


FORK = """
import ctypes, os, signal
ctypes.CDLL("libgomp.so.1", ctypes.{scope})
import paddle, paddle_moe_ext as ext

def step():
    y = ext.moe_grouped_matmul(rows, weight, counts)
    assert (y.numpy() == 512).all()

rows, weight = paddle.ones([600, 512]), paddle.ones([2, 512, 512])
counts = paddle.to_tensor([300, 300])
runtimes = [ctypes.CDLL(name) for name in ("libiomp5.so", "libgomp.so.1")]
for runtime in runtimes:
    runtime.omp_set_num_threads(3)
ext.set_num_threads(2)
threads = len(os.listdir("/proc/self/task"))
step()
assert len(os.listdir("/proc/self/task")) == threads + 1, "OpenMP has started threads"
assert [runtime.omp_get_max_threads() for runtime in runtimes] == [3, 3]
if os.fork() == 0:
    signal.alarm(20)
    step()
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is used on x86 only")
@pytest.mark.parametrize(
    "scope", ["RTLD_GLOBAL", pytest.param("RTLD_LOCAL", marks=pytest.mark.slow)]
)
def test_the_library_opens_no_openmp_region_and_fork_is_safe(scope):
    """oneDNN calls Intel's OpenMP, or GNU's where that is global, as PyTorch makes it."""
    runners.run_python("-c", FORK.format(scope=scope), OMP_NUM_THREADS="3", CUDA_VISIBLE_DEVICES="")


SHORT_OF_MEMORY = """
import resource, paddle, paddle_moe_ext as ext
ext.set_num_threads({threads})
rows, weight = paddle.ones([600, 512]), paddle.ones([2, 512, 512])
counts = paddle.to_tensor([300, 300])
for spare in 1.3, 3, 6, 10, None:
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    limit = resource.RLIM_INFINITY if spare is None else used + int(spare * 2**20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    try:
        y = ext.moe_grouped_matmul(rows, weight, counts)
    except MemoryError:
        assert spare is not None
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
assert (y.numpy() == 512).all()
"""


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_a_first_large_product_that_is_short_of_memory_leaves_later_ones_working(threads):
    runners.run_python(
        "-c", SHORT_OF_MEMORY.format(threads=threads), timeout=60, CUDA_VISIBLE_DEVICES=""
    )


def ones(*shape, dtype="float32"):
    return paddle.ones(shape, dtype)


BAD_ARGUMENTS = [
    (TypeError, "rows must be a paddle.Tensor", lambda: {"rows": np.ones((3, 4))}),
    (TypeError, "weight must be a paddle.Tensor", lambda: {"weight": None}),
    (TypeError, r"weight\[1\] must be a paddle.Tensor", lambda: {"weight": [ones(4, 5), None]}),
    (TypeError, "counts must be a paddle.Tensor", lambda: {"counts": [1, 2]}),
    (TypeError, "bias must be a paddle.Tensor", lambda: {"bias": 1.0}),
    (ValueError, "weight must hold at least one", lambda: {"weight": []}),
    (ValueError, r"rows must have shape \[N, K\]", lambda: {"rows": ones(1, 3, 4)}),
    (ValueError, "rows must have dtype", lambda: {"rows": ones(3, 4, dtype="int32")}),
    (ValueError, "counts must have dtype", lambda: {"counts": ones(2)}),
    (ValueError, r"counts must have shape \[E\]", lambda: {"counts": ones(2, 1, dtype="int64")}),
    (ValueError, r"weight must have shape \[E, K, M\]", lambda: {"weight": ones(4, 5)}),
    (ValueError, r"= \[2, 4, 5\], but has \[3, 4, 5\]", lambda: {"weight": ones(3, 4, 5)}),
    (ValueError, r"= \[2, 4, 4\], but has \[2, 5, 4\]", lambda: {"weight": ones(2, 5, 4)}),
    (
        ValueError,
        "weight must have dtype float32",
        lambda: {"weight": ones(2, 4, 5).astype("float64")},
    ),
    (
        ValueError,
        r"= \[2, 4, 5\], but has \[2, 3, 5\]",
        lambda: {"weight": ones(2, 5, 3).transpose([0, 2, 1])},
    ),
    (ValueError, "each of the 2 experts, but holds 1", lambda: {"weight": [ones(4, 5)]}),
    (
        ValueError,
        r"weight\[1\] must have shape \[K, M\]",
        lambda: {"weight": [ones(4, 5), ones(4, 6)]},
    ),
    (ValueError, r"bias must have shape \[E, M\]", lambda: {"bias": ones(5)}),
    (ValueError, r"bias\[0\] must have shape \[M\]", lambda: {"bias": [ones(1, 5), ones(5)]}),
    (ValueError, "bias must hold a tensor for each", lambda: {"bias": [ones(5)] * 3}),
]


@pytest.mark.parametrize("error, message, change", BAD_ARGUMENTS)
def test_bad_arguments(device, error, message, change):
    def call(trainable=False):
        good = {"rows": ones(3, 4), "weight": ones(2, 4, 5), "counts": ones(2, dtype="int64")}
        good["weight"].stop_gradient = not trainable
        with pytest.raises(error, match=message):
            moe_grouped_matmul(**good | change())

    call()
    call(trainable=True)
    with runners.static_program():
        call()


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize("first, message", [(-1, r"counts\[0\] is -1"), (301, "more than the")])
def test_bad_counts(path, rows, first, message):
    ext.set_check_indices(True)
    with pytest.raises(ValueError, match=message):
        moe_grouped_matmul(ones(rows, 4), ones(2, 4, 5), paddle.to_tensor([first, rows]))
