"""The common call path, apart from any one operator."""

import paddle
import pytest

import paddle_moe_ext as ext
from paddle_moe_ext._call import call, needs_graph
from support.runners import static_program


def test_what_needs_a_graph():
    frozen, trainable = paddle.ones([1]), paddle.create_parameter([1], "float32")
    assert not needs_graph(frozen, None, [], (frozen, frozen))
    assert needs_graph(frozen, [frozen, trainable])
    assert needs_graph(frozen, "no tensor")
    with paddle.no_grad():
        assert not needs_graph(trainable, [trainable])
    with static_program():
        assert needs_graph(frozen)


@pytest.mark.parametrize("full_graph", [False, True])
def test_a_traced_function_needs_a_graph(full_graph):
    def function(x):
        return x + 1 if needs_graph(x) else x - 1

    traced = paddle.jit.to_static(function, full_graph=full_graph)
    assert traced(paddle.zeros([1])).tolist() == [1]


def test_unknown_names_are_refused():
    with pytest.raises(TypeError, match=r"'moe_nothing' is none of .*moe_combine"):
        call("moe_nothing")
    with pytest.raises(TypeError, match=r"'y' is none of .*scatter_index"):
        call("moe_combine", y=None)


def test_a_static_tensor_in_dygraph_is_refused():
    with static_program():
        x = paddle.static.data("x", [2, 2])
        with paddle.base.dygraph.guard(), pytest.raises(TypeError, match="x belongs to a static"):
            ext.moe_combine_no_weight(x, paddle.zeros([1, 1], "int32"))
