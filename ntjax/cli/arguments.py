"""From the command line to a config. Anything that would pass silently or end in a traceback is refused in a line."""

import ast
import math
import runpy
import sys
import textwrap
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ntjax.cli import keys
from ntjax.errors import UsageError, choose, require
from ntjax.storage import digest

_USAGE = """\
Find images on which chosen classifiers fail while others stay right.

usage: ntjax [--config=FILE[:PRESET]] [--workdir=FOLDER] [--config.KEY=VALUE ...]

With no arguments, it runs the bundled demo. The presets are demo (default), cifar10 and imagenet.
A model is a zoo name, ARCH@PATH, timm/NAME, PATH.onnx or package.module:function.
"""


def _shipped() -> dict[str, Path]:
    clone = Path(__file__).parents[2] / "configs"
    folder = clone if (clone / "white_box.py").is_file() else Path(str(resources.files("ntjax.configs")))
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("[!_]*.py"))}


def _load(argument: str) -> tuple[str, ConfigDict]:
    name, _, preset = argument.partition(".py")
    if not name.endswith(("/", "\\")) and ":" in Path(name).name:  # The suffix was left out.
        name, _, preset = name.rpartition(":")
    path, shipped = Path(f"{name}.py").expanduser(), _shipped()
    path = path if path.is_file() else shipped[choose("config", f"{name}.py".removeprefix("configs/"), shipped)]
    namespace = runpy.run_path(str(path))
    require("get_config" in namespace, f"{path} defines no get_config().")
    return path.stem, namespace["get_config"](*filter(None, [preset.removeprefix(":")]))


def leaves(config: ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, ConfigDict) else [(prefix + key, value)]


def number(key: str, text: str) -> float:
    """A finite number, or a fraction such as 8/255."""
    numerator, _, denominator = text.partition("/")
    try:
        value = float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    require(math.isfinite(value), f"{key} must be a number, such as 0.5 or 8/255, not {text!r}.")
    return value


def _convert(key: str, text: str | None, old: Any) -> Any:
    if isinstance(old, bool):
        return choose(f"value of {key}", (text or "true").lower(), ("true", "false", "1", "0")) in ("true", "1")
    if text is None:
        raise UsageError(f"{key} needs a value, as in --config.{key}={old}.")
    if isinstance(old, int):
        require(number(key, text).is_integer(), f"{key} must be a whole number, not {text!r}.")
        return int(number(key, text))
    return number(key, text) if isinstance(old, float) else text


def _flags(argv: Sequence[str]) -> dict[str, str | None]:
    flags: dict[str, str | None] = {}
    waiting = None
    for word in argv:
        if word.startswith("--") or word == "-h":
            name, equals, value = word.lstrip("-").partition("=")
            flags[name], waiting = (value, None) if equals else (None, name)
        else:
            hint = f"--{word}" if "=" in word else f"--config={word}"
            require(waiting, f"Unexpected argument {word!r}. Did you mean {hint}?")
            flags[str(waiting)], waiting = word, None
    return flags


def _help(name: str, config: ConfigDict) -> str:
    configs = [
        f"  {file:<22}{(ast.get_docstring(ast.parse(path.read_text(encoding='utf-8'))) or '').splitlines()[0]}"
        for file, path in _shipped().items()
    ]
    meanings, lines = keys.meanings(config.command), []
    for key, value in leaves(config):
        meaning = meanings.get(key) or meanings.pop(key.partition(".")[0], "")
        if key != "command":
            lines.append(f"  {key}={value:.4g}" if isinstance(value, float) else f"  {key}={value}")
            lines += textwrap.wrap(meaning, 110, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join([_USAGE, "Configs:", *configs, f"\nKeys of {name}.py (add --config=FILE for another's):", *lines])


def parse(argv: Sequence[str]) -> tuple[ConfigDict, Path]:
    """The config with its overrides, and the work directory."""
    flags = _flags(argv)
    require(all(flags.get(flag, "absent") for flag in ("config", "workdir")), "--config and --workdir need a value.")
    name, config = _load(flags.pop("config", None) or "white_box.py")
    if {"help", "h"} & set(flags):
        print(_help(name, config))
        sys.exit(0)
    folder, known = flags.pop("workdir", None), {f"config.{key}": value for key, value in leaves(config)}
    for flag, text in flags.items():
        require(f"config.{flag}" not in known, f"Unknown flag --{flag}. Did you mean --config.{flag}?")
        key = choose("flag", flag, [*known, "config", "workdir", "help"]).removeprefix("config.")
        config.update_from_flattened_dict({key: _convert(key, text, known[flag])})
    results = {key: value for key, value in leaves(config) if key != "distributed"}
    if config.command != "train":
        results.pop("batch_size", None)
    return config, Path(folder or f"runs/{name}-{digest(results)[:8]}").expanduser()
