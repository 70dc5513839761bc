"""Importing this lets Hugging Face transformers take `attn_implementation="foveal"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from foveal._imports import when_imported
from foveal.compat.transformers import _attention, _describe, _sparse, _towers, _trainers
from foveal.compat.transformers._batch import shard_batch
from foveal.compat.transformers._qk_clip import attach_qk_clip

__all__ = ["attach_qk_clip", "shard_batch"]

AttentionInterface.register("foveal", _attention.attend)
# Without a mask function of the same name, transformers would drop the padding.
AttentionMaskInterface.register("foveal", _describe.describe)

when_imported("transformers.models.*.modeling_*", _towers.pack_windows)
when_imported("transformers.models.*.modeling_*", _sparse.follow_indexers)
when_imported("transformers.trainer", _trainers.shard_in_trainer)
when_imported("accelerate.accelerator", _trainers.keep_masks_in_accelerate)
when_imported("trl.models.selective_activation_checkpointing", _trainers.keep_attention_in_trl)
