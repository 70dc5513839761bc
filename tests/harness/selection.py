"""Describes a case's `select` argument, makes it, and says which pairs it shows."""

import dataclasses
import math
import zlib

import torch

from foveal.torch import Selection
from harness.user_mask import arranged

# "random": each list is drawn alone. "near": neighbouring lists name mostly the same blocks, as a
# model's do. Both have holes, empty lists and wild values. "full" is "near" without those.
PATTERNS = ("random", "near", "full")
_FAR = [-(2**63), -(2**32), -(2**31), -2, 2**24, 2**25, 2**31 - 1, 2**32, 2**32 + 1, 2**63 - 1]


@dataclasses.dataclass(frozen=True)
class Select:
    count: int  # K
    key_block: int = 1
    query_block: int = 1
    _: dataclasses.KW_ONLY
    per_head: bool = False  # Whether G is Hkv, or 1.
    pattern: str = "random"
    layout: str = "contiguous"  # As a Mask's.

    def __str__(self):
        words = [f"top{self.count}", f"k{self.key_block}", f"q{self.query_block}"]
        words += ["heads"] * self.per_head + [self.pattern, self.layout]
        return "-".join(word for word in words if word not in ("k1", "q1", "contiguous"))


def _reach(case):
    """For each query row: how many first keys of its document it may see."""
    reach, keys = torch.zeros(math.prod(case.queries.shape), dtype=int), case.key_side.documents()
    for name, (start, length) in case.queries.documents().items():
        count = keys.get(name, (0, 0))[1]
        own = torch.arange(1, length + 1) + (count - length if case.align == "end" else 0)
        reach[start : start + length] = own.clamp(0, count) if case.causal else count
    return reach.view((1, *case.queries.shape)[-2:])


def make_selection(case, device):
    """Seeded by the case's name. Lists prefer the blocks in reach and the two after those, and are
    filled up with later ones."""
    spec, reach = case.select, _reach(case)
    reach = torch.nn.functional.pad(reach, (0, -reach.shape[1] % spec.query_block))
    reach = reach.unflatten(1, (reach.shape[1] // spec.query_block, spec.query_block)).amax(-1)
    preferred = -(-reach // spec.key_block) + 2
    blocks = max(spec.count, int(preferred.max()) if preferred.numel() else 0)
    shape = *preferred.shape, case.heads[1] if spec.per_head else 1
    source = device if math.prod(shape) * blocks > 2**22 else "cpu"
    generator = torch.Generator(source).manual_seed(zlib.crc32(case.name.encode()))

    def uniform(*shape):
        return torch.rand(shape, generator=generator, device=source)

    scores = uniform(*shape, blocks)
    if spec.pattern != "random":
        scores = 0.1 * scores + 0.9 * uniform(shape[0], 1, shape[2], blocks)
    scores += torch.arange(blocks, device=source) < preferred.to(source)[..., None, None]
    indices = scores.topk(spec.count).indices
    indices = indices.gather(-1, uniform(*indices.shape).argsort())
    if spec.pattern != "full":
        far = indices.new_tensor(_FAR)[(uniform(*indices.shape) * len(_FAR)).long()]
        indices = torch.where(uniform(*indices.shape) < 0.04, far, indices)
        indices[(uniform(*indices.shape) < 0.1) | (uniform(*shape, 1) < 0.06)] = -1
    limits = torch.iinfo(case.index_dtype)
    indices = indices.clamp(limits.min, limits.max).to(device, case.index_dtype)
    if spec.layout == "expanded":
        indices = indices[:1, :, :1].expand_as(indices)
    indices = arranged(spec.layout, indices)[(0,) * (2 - len(case.queries.shape))]
    return Selection(indices, spec.key_block, spec.query_block)


def selected(case, select, q_rows, heads, k_length):
    """[document, head, query, key] for documents of `k_length` keys, whose [document, query] rows
    count through the batch."""
    rows, blocks = case.queries.shape[-1], -(-k_length // select.key_block)
    indices = select.indices[(None,) * (4 - select.indices.ndim)]
    group = heads // (case.heads[0] // indices.shape[2])
    q_rows = q_rows[:, None]
    lists = indices[q_rows // rows, q_rows % rows // select.query_block, group[:, None]].long()
    named = lists.new_zeros(*lists.shape[:-1], blocks + 2, dtype=torch.bool)
    named.scatter_(-1, lists.clamp(-1, blocks) + 1, True)
    return named[..., 1 + torch.arange(k_length, device=named.device) // select.key_block]
