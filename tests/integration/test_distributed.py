"""CPU ranks over loopback. The checks themselves are in the rank_*.py scripts."""

import socket
from pathlib import Path

import pytest

from build_support.toolchain import ROOT
from support.runners import needs_paddle_3, run_python

HERE = Path(__file__).parent


@needs_paddle_3
@pytest.mark.parametrize(
    "script, ranks, last_words",
    [
        pytest.param(
            HERE / "rank_auto_parallel.py", 2, "all checks passed", marks=pytest.mark.slow
        ),
        pytest.param(HERE / "rank_conformance.py", 2, "all checks passed", marks=pytest.mark.slow),
        (HERE / "rank_expert_parallel.py", 2, "all checks passed"),
        *(
            pytest.param(
                HERE / "rank_expert_parallel.py", ranks, "all checks passed", marks=pytest.mark.slow
            )
            for ranks in (3, 4)
        ),
        pytest.param(
            ROOT / "docs/examples/expert_parallel.py", 2, ": loss", marks=pytest.mark.slow
        ),
    ],
    ids=[
        "auto-parallel",
        "conformance",
        "expert-parallel",
        "expert-parallel-3",
        "expert-parallel-4",
        "example",
    ],
)
def test_several_ranks(tmp_path, script, ranks, last_words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        master = f"127.0.0.1:{free.getsockname()[1]}"
    run_python(
        *("-m", "paddle.distributed.launch", f"--nproc_per_node={ranks}", "--host=127.0.0.1"),
        *(f"--master={master}", f"--log_dir={tmp_path}", script),
        timeout=180,
        PADDLE_DISTRI_BACKEND="gloo",
        GLOO_SOCKET_IFNAME="lo",
        PYTHONPATH=str(HERE.parent),
    )
    for rank in range(ranks):
        assert last_words in (tmp_path / f"workerlog.{rank}").read_text()


@needs_paddle_3
@pytest.mark.slow
def test_one_rank_trains_through_dist_to_static():
    """With more ranks, Paddle builds the graph, but needs a GPU to run it."""
    printed = run_python(HERE / "rank_conformance.py", PYTHONPATH=str(HERE.parent))
    assert "all checks passed" in printed
