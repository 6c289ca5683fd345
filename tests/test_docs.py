import re
from pathlib import Path

import pytest

from ntjax.cli import arguments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S):
        exec(block, namespace)
    assert namespace["result"].joint.any()


def test_every_command_in_the_docs_and_configs_parses():
    text = "\n".join(path.read_text() for path in (*PAGES, *ROOT.glob("configs/**/*.py")))
    commands = re.findall(r"^ *python main.py(.*)", re.sub(r"\\+\n", " ", text), re.M)
    assert len(commands) > 20
    for command in commands:
        config, _ = arguments.parse([word for word in command.partition("#")[0].split() if word.startswith("--c")])
        assert config.command
