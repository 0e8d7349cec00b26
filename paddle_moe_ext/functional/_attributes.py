from typing import Any

from .._call.operators import OPERATORS


def checked_attributes(operator_name: str, columns: int, **attributes: Any) -> dict[str, Any]:
    """Asks InferMeta now, so that a constructor refuses what the first call would.

    The operator's last variant must take one float matrix, which here has `columns` columns.
    """
    operator = OPERATORS[operator_name]
    checked = {name: check(name, attributes[name]) for name, check in operator.attributes}
    variant = operator.variants[-1]
    absent = [None] * (len(variant.inputs) - 1)
    variant.check([([1, columns], "float32"), *absent], list(checked.values()))
    return checked
