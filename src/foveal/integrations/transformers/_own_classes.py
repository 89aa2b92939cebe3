"""Models that look `attn_implementation` up in a table of their own attention classes.

They never call a registered function, and transformers lets them fail with a bare KeyError.
"""

import functools
import sys
from typing import Any, NoReturn

from transformers import PreTrainedModel

from foveal.integrations.transformers._mask import NAME, unsupported


def _refuse(table: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise unsupported(
        f"the model takes its attention from {table}, not from transformers' AttentionInterface",
        "eager",
    )


def refuse_in_tables() -> None:
    """Put a refusal into a model's tables once it asks for Foveal, before it builds its layers.

    transformers has no hook there, and importing every model to find the tables would take long.
    """
    original = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(original)
    def checked(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        found = original(model, *args, **kwargs)
        for base in type(model).__mro__ if found == NAME else ():
            for name, table in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
                if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict):
                    table.setdefault(NAME, functools.partial(_refuse, name))
        return found

    PreTrainedModel.get_correct_attn_implementation = checked  # type: ignore[method-assign,assignment]
