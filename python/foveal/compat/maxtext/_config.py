"""MaxText's configuration, with Foveal's setting and without the limits of other kernels."""

import functools
from typing import Any, Literal

from maxtext.common.common_types import ReorderStrategy, ShardMode
from maxtext.configs import maxtext_engine_types, pyconfig, types
from maxtext.utils.accelerator_to_spec_map import get_system_characteristics

from foveal.compat.maxtext._settings import AXIS, NAME, OVERLAP_RULES, STRATEGIES, refuse

# These replace the layers that the adapter hooks into, so a switch would have no effect.
_OTHER_MODEL_CODE = ("use_batch_split_schedule", "use_m3_model")
_OTHER_GEMMS = ("use_sliced_mla_proj", "query_proj_kernel_gather_once")


class _WithFoveal(types.BaseModel):  # type: ignore[misc]
    """A mixin for MaxText's configuration classes. It reads their fields."""

    foveal_overlap: Literal["disabled", "mlp", "full"] = "disabled"

    def __init__(self, **keys: Any) -> None:
        # MaxText ties most strategies and the striped order to TPUs or to Transformer Engine, so
        # its validators see the defaults in their place.
        withheld = _take_context_parallel_keys(keys) if keys.get("attention") == NAME else {}
        super().__init__(**keys)
        for name, value in withheld.items():
            setattr(self, name, value)
        if self.attention == NAME:
            self._check_attention()
        if self.foveal_overlap != "disabled":
            self._check_overlap()
            rules = [[rule, [AXIS]] for rule in OVERLAP_RULES[self.foveal_overlap]]
            for name in ("logical_axis_rules", "logical_axis_rules_for_eval"):
                setattr(self, name, [*getattr(self, name), *rules])

    def _validate_usp_context_parallelism(self) -> None:
        if self.attention != NAME:
            super()._validate_usp_context_parallelism()

    def _devices(self, axis: str) -> int:
        """Negative if MaxText infers it later."""
        sizes = [getattr(self, f"{network}_{axis}_parallelism") for network in ("ici", "dcn")]
        return -1 if min(sizes) < 0 else int(sizes[0] * sizes[1])

    def _check_attention(self) -> None:
        is_usp = self.context_parallel_strategy == "usp"
        if not is_usp and self._devices("context_usp_ulysses") != 1:
            raise ValueError(
                "ici_context_usp_ulysses_parallelism or its dcn form is set; expected "
                "context_parallel_strategy=usp with it"
            )
        if (topology := self.compile_topology) and (
            self.internal_compile or get_system_characteristics(topology).platform != "gpu"
        ):
            refuse({f"compile_topology={topology}, which is no GPU": True})
        refuse(
            {name: getattr(self, name) for name in (*_OTHER_MODEL_CODE, "use_indexer")}
            | {"local_context_parallel_strategy": self.local_context_parallel_strategy}
            | {"saving ulysses_qkv": types.RematLocation(self.ulysses_qkv).value != "remat"}
        )

    def _check_overlap(self) -> None:
        setting = f"foveal_overlap={self.foveal_overlap}"
        if self._devices(AXIS) == 1 or self._devices("tensor") != 1:
            raise ValueError(
                f"{setting} needs ici_tensor_sequence_parallelism above 1, and "
                "ici_tensor_parallelism=1"
            )
        if ShardMode(self.shard_mode) is ShardMode.EXPLICIT:
            raise ValueError(f"{setting} does not support shard_mode=explicit; expected auto")
        recipe = types.QuantizationType(self.quantization or "").value
        # Those two keep their scales as state, which a shard_map cannot update.
        if recipe and (not self.use_qwix_quantization or recipe in ("fp8_gpu", "fp8_nanoo")):
            raise ValueError(
                f"{setting} does not support quantization={recipe} with "
                f"use_qwix_quantization={self.use_qwix_quantization}; expected a stateless Qwix "
                "recipe, such as int8 or fp8"
            )
        bypasses = _OTHER_GEMMS if self.foveal_overlap == "full" else ()
        for name in (*_OTHER_MODEL_CODE, *bypasses):
            if getattr(self, name):
                raise ValueError(f"{setting} does not support {name}; turn one of them off")


class Config(_WithFoveal, types.MaxTextConfig):  # type: ignore[misc]
    pass


class CompileConfig(_WithFoveal, maxtext_engine_types.CompileConfig):  # type: ignore[misc]
    pass


class RLConfig(_WithFoveal, types.RLConfig):  # type: ignore[misc]
    pass


_IN_PLACE_OF = {ours.__bases__[1]: ours for ours in (Config, CompileConfig, RLConfig)}


def _take_context_parallel_keys(keys: dict[str, Any]) -> dict[str, Any]:
    strategy = str(keys.pop("context_parallel_strategy", "all_gather")).lower()
    if strategy not in STRATEGIES:
        raise ValueError(
            f"context_parallel_strategy is {strategy!r}; expected one of {[*STRATEGIES]}"
        )
    order = ReorderStrategy(keys.pop("context_parallel_reorder_strategy", ReorderStrategy.AUTO))
    return {"context_parallel_strategy": strategy, "context_parallel_reorder_strategy": order}


def install() -> None:
    original = pyconfig._initialize_pydantic

    @functools.wraps(original)
    def initialize(argv: Any = None, config_class: type = types.MaxTextConfig, **keys: Any) -> Any:
        return original(argv, _IN_PLACE_OF.get(config_class, config_class), **keys)

    pyconfig._initialize_pydantic = initialize
