"""docs/masks.md prints its pictures and matches FlexAttention, and its example runs."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

import shared_prompt
from foveal.torch import attention, masks

PAGE = (Path(__file__).parents[2] / "docs" / "masks.md").read_text()
EQUIVALENTS = re.findall(r"^\| (.*?) \| `(.*)` \| `(.*)` \|$", PAGE.split("## From Flex")[1], re.M)


def test_each_snippet_prints_its_picture(capsys):
    names = {}
    snippets = re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", PAGE, re.DOTALL)
    assert len(snippets) > 5
    for code, picture in snippets:
        exec(code, names)
        assert capsys.readouterr().out == picture


@pytest.mark.parametrize(("name", "mask_mod", "arguments"), EQUIVALENTS, ids=lambda x: x[:12])
def test_the_equivalents_of_flex_attention(name, mask_mod, arguments):
    rows = torch.arange(12)
    names = {"T": 12, "W": 3, "P": 5, "rows": rows, "masks": masks, "ids": 1 + rows // 5}
    names |= {"images": rows // 3 * (rows // 3 % 2), "lengths": [4, 3, 5], "parents": [-1, 0, 0]}
    names["ends"] = torch.tensor([12] * 4 + [7] * 3 + [12] * 5)
    function = eval("lambda b, h, i, j: " + mask_mod.replace("\\|", "|"), names)
    zeros, options = torch.zeros(12, 1, 1), eval(f"dict({arguments})", names)
    seen = attention(zeros, zeros, torch.eye(12)[:, None], **options)[:, 0] > 0
    assert torch.equal(seen, create_mask(function, 1, 1, 12, 12, "cpu")[0, 0])


def test_the_example_of_a_shared_prompt(device, monkeypatch, capsys):
    monkeypatch.setattr(shared_prompt, "why_not_gpu", lambda: device == "cpu")
    assert shared_prompt.main() < (1e-5 if device == "cpu" else 3e-2)  # fp32, or bf16.
    assert "760 tokens in place of 1760" in capsys.readouterr().out
