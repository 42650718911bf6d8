"""The public surface as lines of text. `python -m tests.support.surface` prints it."""

import inspect
import re

import typer

import jaxrl
from jaxrl.cli import app
from jaxrl.envs.registry import BUILT_IN
from tests.support.runs import ROOT


def surface():
    return [*python_names(), *commands(), *config_keys(), *worlds()]


def python_names():
    for name in jaxrl.__all__:
        value = getattr(jaxrl, name)
        yield f"jaxrl.{name}"
        if inspect.isfunction(value):
            yield from arguments(f"jaxrl.{name}", value)
        elif not issubclass(value, Exception):
            members = [own for own in {**vars(value), **inspect.get_annotations(value)} if not own.startswith("_")]
            for member in sorted(members):
                yield f"jaxrl.{name}.{member}"
                if inspect.isfunction(method := vars(value).get(member)):
                    yield from arguments(f"jaxrl.{name}.{member}", method)
    yield from arguments("jaxrl.TimeStep", jaxrl.TimeStep)


def arguments(name, function):
    for place, own in enumerate(inspect.signature(function).parameters.values()):
        position = f"{place}: " if own.kind is own.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({position}{own.replace(annotation=own.empty)})"


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"jaxrl {name} {flag}" for own in command.params for flag in own.opts if flag.startswith("-"))


def config_keys():
    reference = (ROOT / "docs" / "config.md").read_text(encoding="utf-8")
    yield from (f"key {key}" for key in re.findall(r"^\| `(.+?)` \|", reference, re.MULTILINE))
    yield from (f"config {path.stem}" for path in sorted(ROOT.glob("configs/*.yaml")))


def worlds():
    yield from (f"env.id {name}" for name in BUILT_IN)


if __name__ == "__main__":
    print(*surface(), sep="\n")
