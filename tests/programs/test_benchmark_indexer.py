"""The indexer's benchmark, on a tiny problem."""

from benchmarks import indexer


def test_it_reports_each_pass(capsys):
    indexer.main(["--tokens", "40", "--heads", "2", "--count", "4", "--rounds", "1"])
    header, _, row = capsys.readouterr().out.splitlines()[2:]
    assert all(name in header for name in ("top_keys", "its backward", "selected_weights"))
    assert "40 tokens, 2 heads of 128, top 4" in row
