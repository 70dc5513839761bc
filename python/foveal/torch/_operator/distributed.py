"""DTensors. Batch rows and heads are independent, so each rank attends to its own."""

import math
from typing import Any

import torch
from torch import Tensor

from foveal._arguments import Options, argument_of
from foveal.torch._groups import is_distributed
from foveal.torch._operator.inputs import Attend, Inputs, Results

_BATCH, _HEADS = 0, 1
# Each input's batch axis and head axis, counted from the end. One that it lacks is broadcast.
_AXES: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(("q", "k", "v", "select_indices"), (-4, -2)),
    **dict.fromkeys(("sink", "alibi", "q_scale", "k_scale", "v_scale"), (None, -1)),
    **dict.fromkeys(("seqlens_q", "seqlens_k"), (-1, None)),
    **dict.fromkeys(("segment_ids_q", "segment_ids_k"), (-2, None)),
    **dict.fromkeys(("bias", "mask"), (-4, -3)),
    "mask_query": (-4, None),
    "mask_key": (-3, None),
}
_PER_KEY_HEAD = ("k", "v", "k_scale", "v_scale", "select_indices")


def attention(attend: Attend, inputs: Inputs, options: Options) -> Results:
    """Calls `attend` with this rank's parts. The results are DTensors if q is one."""
    given = [(name, x) for name, x in zip(Inputs._fields, inputs, strict=True) if x is not None]
    if not is_distributed(inputs.q):
        own = {n: _beside_local(n, x, inputs.q) for n, x in given if is_distributed(x)}
        return attend(inputs._replace(**own), options)

    shards = _Shards(inputs.q, inputs.k)
    own = {name: shards.local(name, x) for name, x in given}
    options = options._replace(
        batch_offset=options.batch_offset + shards.first[_BATCH],
        head_offset=options.head_offset + shards.first[_HEADS],
    )
    out, lse, max_logit = attend(inputs._replace(**own), options)
    if not max_logit.numel():  # Nobody asked for the statistics.
        return shards.like_q(out), lse, max_logit
    return shards.like_q(out), shards.like_q(lse), shards.largest(max_logit)


def _beside_local(name: str, x: Any, q: Tensor) -> Any:
    """Tensor parallelism in transformers unwraps q, k and v, and leaves the sinks a DTensor."""
    from torch.distributed.tensor import Shard

    if name not in ("sink", "alibi"):
        raise TypeError(
            f"{argument_of(name)} is a DTensor beside a plain q; expected its to_local(), or q too"
        )
    mesh, heads = x.device_mesh, q.shape[-2:-1]
    if any(placement.is_partial() for placement in x.placements):
        raise ValueError(f"{name} has placements {x.placements}; expected Shard(0) or Replicate()")
    if mesh.ndim == 1 and x.ndim == 1 and heads and x.shape[0] == heads[0] * mesh.size():
        x = x.redistribute(placements=[Shard(0)])
    return x.to_local()


class _Shards:
    """How q's mesh divides the batch and the heads."""

    def __init__(self, q: Any, k: Tensor) -> None:
        from torch.distributed.tensor import Shard

        if q.ndim not in (3, 4) or k.ndim != q.ndim:
            raise ValueError(
                f"q and k have shapes {list(q.shape)} and {list(k.shape)}; expected [batch, "
                "tokens, heads, head size] for both, or [tokens, heads, head size]"
            )
        self.mesh, self.placements = q.device_mesh, q.placements
        self.sizes, self.key_heads = (q.shape[0] if q.ndim == 4 else 1, q.shape[-2]), k.shape[-2]
        self.cuts: list[int | None] = []  # What each axis of the mesh divides.
        self.first, self.ranks, left = [0, 0], [1, 1], list(self.sizes)
        for axis, placement in enumerate(q.placements):
            if placement.is_replicate():
                self.cuts.append(None)
                continue
            if type(placement) is not Shard or placement.dim % q.ndim - q.ndim not in _AXES["q"]:
                raise ValueError(
                    f"q has placements {q.placements}; expected Replicate(), or Shard() of the "
                    "batch or the heads. To shard tokens, pass this rank's rows and cp"
                )
            cut, ranks = _HEADS if placement.dim % q.ndim else _BATCH, self.mesh.size(axis)
            chunk = -(-left[cut] // ranks)  # DTensor cuts as torch.chunk does.
            skipped = min(chunk * self.mesh.get_local_rank(axis), left[cut])
            left[cut] = min(chunk, left[cut] - skipped)
            self.first[cut] += skipped
            self.ranks[cut] *= ranks
            self.cuts.append(cut)
        heads, ranks = self.sizes[_HEADS], self.ranks[_HEADS]
        if heads % ranks or not self.key_heads or heads % self.key_heads:
            raise ValueError(
                f"q has {heads} heads; expected a multiple of the {ranks} ranks that shard them, "
                f"and of k's {self.key_heads} heads"
            )

    def local(self, name: str, x: Any) -> Any:
        """This rank's part. A plain tensor counts as replicated."""
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        if name == "device_seed":  # The first rank's draw, for all.
            draw = x * int(not any(map(self.mesh.get_local_rank, range(self.mesh.ndim))))
            return DTensor.from_local(draw, self.mesh, [Partial()] * self.mesh.ndim).full_tensor()
        if not is_distributed(x):
            x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim)
        elif x.device_mesh != self.mesh:
            raise ValueError(
                f"{argument_of(name)} is on {x.device_mesh}; expected q's mesh, {self.mesh}"
            )

        axes = [self._axis(name, x, cut) for cut in (_BATCH, _HEADS)]
        # Ranks that share a key head get all, and pick theirs.
        picks = name in _PER_KEY_HEAD and self.key_heads % self.ranks[_HEADS] != 0
        head_axis, axes[_HEADS] = axes[_HEADS], None if picks else axes[_HEADS]
        placements: list[Any] = []
        gradients: list[Any] = []
        for cut in self.cuts:
            axis = None if cut is None else axes[cut]
            placements.append(Replicate() if axis is None else Shard(axis))
            # Where ranks use one value for different queries, each has a share of its gradient.
            gradients.append(Partial() if cut is not None and axis is None else placements[-1])
        # The redistribution's backward pass sums those shares, even if its forward does nothing.
        own = x.redistribute(placements=placements).to_local(grad_placements=gradients)
        if picks and head_axis is not None:
            return own.index_select(head_axis, self._own_key_heads(own))
        return own

    def _axis(self, name: str, x: Tensor, cut: int) -> int | None:
        axis = _AXES.get(name, (None, None))[cut]
        if axis is None or -axis > x.ndim or cut not in self.cuts:
            return None
        broadcasts = name in ("bias", "mask") or (name == "select_indices" and cut == _HEADS)
        if broadcasts and x.shape[axis] == 1:
            return None
        whole = self.key_heads if cut == _HEADS and name in _PER_KEY_HEAD else self.sizes[cut]
        if x.shape[axis] != whole:
            raise ValueError(
                f"{argument_of(name)} has shape {list(x.shape)}; beside a DTensor q, expected the "
                f"{('batch rows', 'heads')[cut]} of all ranks, {whole}, on axis {axis}"
            )
        return x.ndim + axis

    def _own_key_heads(self, like: Tensor) -> Tensor:
        """One for each run of this rank's query heads that no GQA group's end can divide."""
        first, heads = self.first[_HEADS], self.sizes[_HEADS]
        count, group = heads // self.ranks[_HEADS], heads // self.key_heads
        run = math.gcd(count, group)
        return torch.arange(first, first + count, run, device=like.device) // group

    def like_q(self, own: Tensor) -> Any:
        from torch.distributed.tensor import DTensor

        if self.sizes[_BATCH] % self.ranks[_BATCH] == 0:
            return DTensor.from_local(own, self.mesh, self.placements)
        shape = torch.Size([self.sizes[_BATCH], own.shape[1], self.sizes[_HEADS], *own.shape[3:]])
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(own, self.mesh, self.placements, shape=shape, stride=stride)

    def largest(self, max_logit: Tensor) -> Any:
        """Over the whole batch. Gathered, since a collective's maximum may pass over a NaN."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        cut_so = [Replicate() if cut is None else Shard(cut) for cut in self.cuts]
        by_rank = DTensor.from_local(max_logit[None], self.mesh, cut_so)
        whole = by_rank.redistribute(
            placements=[Shard(1) if cut == _HEADS else Replicate() for cut in self.cuts]
        )
        placements = [Shard(0) if cut == _HEADS else Replicate() for cut in self.cuts]
        return DTensor.from_local(whole.to_local().amax(0), self.mesh, placements)
