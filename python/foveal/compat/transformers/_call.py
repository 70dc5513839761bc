"""Finds the keywords that a model was called with, which some models keep from their layers."""

import inspect
from typing import Any

from transformers import PreTrainedModel


def keywords_of(config: object) -> dict[str, Any] | None:
    """Those of the running models that have this config, or None outside them. Inner ones win.

    transformers hands over neither a model nor its keywords, so only the stack has them. Dynamo
    cannot trace this.
    """
    found: dict[str, Any] | None = None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_flags & inspect.CO_VARKEYWORDS and code.co_varnames[0] == "self":
            values = frame.f_locals
            if _has_config(values.get("self"), config):
                found = values.get("kwargs", {}) | (found or {})
    return found


def _has_config(model: object, config: object) -> bool:
    own = vars(model).get("config") if isinstance(model, PreTrainedModel) else None
    return own is not None and (own is config or getattr(own, "text_config", own) is config)
