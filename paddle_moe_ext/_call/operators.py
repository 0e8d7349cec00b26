"""The operators as infermeta/ declares them, and the choice among an operator's variants."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._arguments import ATTRIBUTE_CHECKS
from .._library import library


class Port(NamedTuple):
    name: str  # as registered
    argument: str  # as in Python
    kind: str  # input, optional or list; output, constant or private
    sources: list[str]  # the inputs that an output is differentiable in; empty for all


@dataclass(frozen=True, eq=False)
class Variant:
    """One registered op. Its functions take a list of inputs and a list of attributes."""

    name: str
    inputs: list[Port]
    outputs: list[Port]
    trainable: frozenset[str]
    sharded: bool
    run_without_graph: Callable[[list[Any], list[Any]], list[Any]]
    check: Callable[[list[Any], list[Any]], list[str]]


class Operator:
    def __init__(self, records: list[dict[str, Any]]) -> None:
        self.variants = [_variant_of(record) for record in records]
        self.attributes = [(n, ATTRIBUTE_CHECKS[t]) for n, t in records[0]["attributes"].items()]
        self.inputs = {port.argument: port for v in self.variants for port in v.inputs}
        self.arguments = {*self.inputs, *records[0]["attributes"]}
        self.required = frozenset.intersection(*map(_required_by, self.variants))
        self.choose = functools.cache(self._choose)

    def _choose(self, given: tuple[str, ...], trainable: tuple[str, ...]) -> Variant:
        fitting = [
            variant
            for variant in self.variants
            if _required_by(variant) <= set(given) <= {port.argument for port in variant.inputs}
        ]
        if not fitting:
            raise ValueError(f"these inputs cannot be given together: {', '.join(given)}")
        # A graph that is built with nothing to train may be trained once it has been loaded.
        wanted = fitting[0].trainable.intersection(trainable) or fitting[0].trainable
        return min((v for v in fitting if wanted <= v.trainable), key=lambda v: len(v.trainable))


def _required_by(variant: Variant) -> frozenset[str]:
    return frozenset(port.argument for port in variant.inputs if port.kind != "optional")


def _variant_of(record: dict[str, Any]) -> Variant:
    inputs, outputs, trainable = (
        [Port(*port) for port in record[key]] for key in ("inputs", "outputs", "trainable")
    )
    return Variant(
        record["name"],
        inputs,
        outputs,
        frozenset(port.argument for port in trainable),
        record["sharded"],
        record["run_without_graph"],
        record["check"],
    )


OPERATORS = {
    name: Operator([record for record in library.variants if record["operator"] == name])
    for name in {record["operator"] for record in library.variants}
}
