"""The examples that users copy first."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/linear.md", "docs/fp8.md"])
def test_the_first_example_runs(page):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[1], names)
    assert names["y"].isfinite().all()


def test_every_example_about_experts():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "moe.md").read_text(), re.S):
        exec(code, names)
    assert names["y"].isfinite().all() and names["layer"].weight.grad.any() and names["sums"].shape == (8, 256, 512)


def test_every_example_about_generating():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "generation.md").read_text(), re.S):
        exec(code, names)
        assert names["y"][0, :3].tolist() == [5, 6, 7] and names["y"].shape[1] > 3


def test_ci_runs_the_readme_test_command():
    (command,) = (line for line in (ROOT / "README.md").read_text().splitlines() if "bin/pytest" in line)
    assert command in (ROOT / ".ci" / "run").read_text()
