"""The snippets of docs/sparse.md run."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "sparse.md").read_text()


def test_the_snippets_run_in_order():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(code, names)
    assert names["out"].isfinite().all()
