from typing import Any

from .. import _arguments
from .._call.variants import VARIANTS


def checked_attributes(operator_name: str, columns: int, **attributes: Any) -> dict[str, Any]:
    """Asks InferMeta now, so that a constructor refuses what the first call would.

    The operator's last variant must take one float matrix, which here has `columns` columns.
    """
    *_, variant = (variant for variant in VARIANTS.values() if variant.operator == operator_name)
    checked = {
        name: _arguments.attribute(name, attributes[name], example)
        for name, example in variant.attributes.items()
    }
    absent = [None] * (len(variant.inputs) - 1)
    variant.check([([1, columns], "float32"), *absent], list(checked.values()))
    return checked
