"""Runs the code blocks of a page of the manual, from top to bottom, in the working directory.

Comments on the lines before a block direct it:

    <!-- file: ledge.py -->                  write the block to that file
    <!-- needs: a GPU -->                    do not run it, for lack of hardware or a program
    <!-- tested by: tests/x.py::test_y -->   that test runs it instead
    <!-- uses: tutorial.md -->               first write the files of that page

Otherwise `sh` runs in bash, `python` runs in the page's namespace, `yaml` is loaded as a config and `text` is output.
"""

import importlib
import math
import os
import re
import runpy
import subprocess
import sys
import textwrap
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest

from jaxrl.cli import main
from jaxrl.config.load import load_config
from jaxrl.config.schema import Config
from jaxrl.launch import request
from tests.support.runs import ROOT

DOCS = ROOT / "docs"
_DIRECTIVES = ("file", "needs", "tested by", "uses")
_RUNNABLE, _INERT = ("sh", "python", "yaml", "text"), ("csv", "json", "csharp", "powershell")
_BLOCK = re.compile(r"^((?: *<!--.*-->\n)*) *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)
_SIZES = {"env.num_envs": 4, "ppo.rollout_length": 32, "ppo.minibatch_size": 64, "eval.episodes": 4}
_MAX_STEPS, _MAX_EPISODES = 4000, 8
# Bash does the parsing, and hands `jaxrl ...` and `python FILE.py` to this process, which has JAX imported already.
# So these commands run one at a time, and do not see variables that the block exports.
_PRELUDE = r"""
_here() {
    printf '%s\0' "$PWD" "$@" > "$_BOX/words"; echo >&$_ASK
    local status; read status; cat "$_BOX/out"; return $status
} <&$_ANSWER
jaxrl() { _here jaxrl "$@"; }
python() { if [[ $1 == *.py ]]; then _here "$@"; else command python "$@"; fi; }
pip() { echo "An install needs a 'tested by' comment." >&2; return 1; }
"""


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str
    directives: dict[str, str]


def read_blocks(page: str) -> list[Block]:
    """Fails on anything that the runner would not understand."""
    text, blocks = (DOCS / page).read_text(encoding="utf-8"), []
    stray = re.search(r"```|<!--.*", _BLOCK.sub("", text))
    assert not stray, f"{page}: {stray[0]} is not part of a block. A comment goes on the line before a fence."
    for match in _BLOCK.finditer(text):
        line = text.count("\n", 0, match.start(2)) + 1
        pairs = [comment.partition(": ")[::2] for comment in re.findall(r"<!-- *(.*?) *-->", match[1])]
        block = Block(f"{page}:{line}", match[2], textwrap.dedent(match[3]), dict(pairs))
        assert len(block.directives) == len(pairs), f"{block.place}: a directive is repeated"
        for name, value in pairs:
            assert name in _DIRECTIVES and value, f"{block.place}: unknown directive '{name}'"
        known = _RUNNABLE + (_INERT if block.directives.keys() - {"uses"} else ())
        assert block.language in known, f"{block.place}: cannot run a block of '{block.language}'"
        if other := block.directives.get("uses"):
            assert (DOCS / other).is_file(), f"{block.place}: there is no page {other}"
        if test := block.directives.get("tested by"):
            file, _, name = test.partition("::")
            source = (ROOT / file).read_text(encoding="utf-8") if (ROOT / file).is_file() else ""
            assert f"\ndef {name.partition('[')[0]}(" in source, f"{block.place}: there is no test {test}"
        blocks.append(block)
    return blocks


def run_page(page: str, monkeypatch: pytest.MonkeyPatch) -> dict[str, object]:
    """Returns the namespace of the page's Python blocks."""
    names: dict[str, object] = {"__name__": "__main__"}
    folder = Path.cwd()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    try:
        for block in read_blocks(page):
            print(f"--- {block.place}")
            run_block(block, names)
    finally:  # another page may have a file of the same name
        for file in folder.glob("*.py"):
            if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
                del sys.modules[file.stem]
    return names


def run_block(block: Block, names: dict[str, object]) -> None:
    others = read_blocks(block.directives["uses"]) if "uses" in block.directives else []
    for source in [*others, block]:
        if file := source.directives.get("file"):
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            Path(file).write_text(source.code, encoding="utf-8")
            importlib.invalidate_caches()
    if block.directives.keys() & {"needs", "tested by"}:
        return
    if block.language == "yaml":
        Path("_block.yaml").write_text(block.code, encoding="utf-8")
        load_config("_block.yaml")
    elif block.language == "python" and not file:
        exec(compile(block.code, block.place, "exec"), names)
    elif block.language == "sh" and not file:
        assert _run_shell(block.code) == 0, f"{block.place} failed:\n{block.code}"


def _run_shell(code: str) -> int:
    (asked, ask), (answer, answered) = os.pipe(), os.pipe()
    with TemporaryDirectory() as box, os.fdopen(asked) as requests, os.fdopen(answered, "w") as replies:
        env = os.environ | {"_BOX": box, "_ASK": str(ask), "_ANSWER": str(answer)}
        command = ["bash", "-e", "-o", "pipefail", "-c", _PRELUDE + code]
        shell = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, pass_fds=(ask, answer))
        os.close(ask)
        os.close(answer)
        for _ in requests:
            folder, *words = Path(box, "words").read_text(encoding="utf-8").split("\0")[:-1]
            with chdir(folder), Path(box, "out").open("w", encoding="utf-8") as out, redirect_stdout(out):
                status = _run_command(words)
            print(status, file=replies, flush=True)
        return shell.wait()


def _run_command(words: list[str]) -> int:
    try:
        with patch.object(sys, "argv", words):
            main() if words[0] == "jaxrl" else runpy.run_path(words[0], run_name="__main__")
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    return 0


def shrink(monkeypatch: pytest.MonkeyPatch) -> None:
    """Make every run and evaluation in this process small."""
    complete = request.complete
    monkeypatch.setattr(request, "complete", lambda *arguments: _small(complete(*arguments)))
    for verb in ("evaluate", "record", "play"):
        module = importlib.import_module(f"jaxrl.api.{verb}")
        monkeypatch.setattr(module, "as_count", lambda count, whole=module.as_count: min(whole(count), _MAX_EPISODES))


def _small(config: Config) -> Config:
    """A larger budget stays larger, so that extending a run trains it further. A small config is left as it is."""
    whole = config.total_steps
    steps = whole if whole <= _MAX_STEPS else min(math.isqrt(whole), _MAX_STEPS)
    keys: dict[str, object] = {"total_steps": steps}
    for key in ("eval.every", "self_play.snapshot_every", "self_play.turn_length", *_SIZES):
        section, name = key.split(".")
        if value := getattr(getattr(config, section), name):
            keys[key] = min(value, _SIZES[key]) if key in _SIZES else max(value * steps // whole, 1)
    return config.with_keys({"total_steps": steps} if config.is_unity else keys)
