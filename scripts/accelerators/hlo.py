"""The kernels of an optimised HLO module, each with the bytes that it moves and the arithmetic of its products."""

import ast
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from accelerators.thunks import field, loop_turns

_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}  # the operand that is written into the first
_PHASES = {"gradient_steps": "learning", "ticks": "acting"}  # by the scope of their loop
_PARTS = {  # the first that matches an instruction's Python stack
    "world": r"jaxrl/envs/",
    "memory": r"policy/memory/|[/(]memory[/)]",
    "optimiser": r"ppo/optimizer",
    "encoder": r"policy/encoders",
    "heads and loss": r"jaxrl/policy/|ppo/loss",
}


@dataclass(frozen=True)
class Instruction:
    name: str
    type: str
    kind: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        arrays = re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", self.type)
        return sum(int(bits or 8) * math.prod(_numbers(shape)) for bits, shape in arrays) // 8

    @property
    def shape(self) -> list[int]:
        return _numbers(field(r"\[([\d,]*)\]", self.type))


Computation = dict[str, Instruction]


@dataclass(frozen=True)
class Kernel:
    name: str
    phase: str
    part: str
    launches: int  # in an update
    bytes: float  # this and the next are for one launch
    flops: Counter[str]  # of its matrix products, by the type of their operands


class Module:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, Computation] = {}
        for entry, name, lines in re.findall(r"^(ENTRY )?%(\S+) \(.*\{\n((?:(?!\}$).*\n)+)\}$", text, re.MULTILINE):
            found = re.findall(r"^  (?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)", lines, re.MULTILINE)
            self._computations["ENTRY" if entry else name] = {
                name: Instruction(name, result, kind, re.findall(r"%([^\s,]+)", operands), attributes)
                for name, result, kind, operands, attributes in found
            }
        files = dict(re.findall(r'^(\d+) "(.*)"', field(r"(?s)FileNames\n(.*?)\n\n", text), re.MULTILINE))
        locations = dict(re.findall(r"^(\d+) \{file_name_id=(\d+)", text, re.MULTILINE))
        frames = re.findall(r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", text, re.MULTILINE)
        # XLA prints a parent's id one too high.
        self._frames = {frame: (files[locations[at]], str(int(parent) - 1)) for frame, at, parent in frames}

    def kernels(
        self, occupancy: float, name: str = "ENTRY", launches: int = 1, phase: str = "once"
    ) -> Iterator[Kernel]:
        """Of a branch, only the side that moves more bytes counts."""
        computation = self._computations[name]
        for op in computation.values():
            called = field(r"(?:body|calls|to_apply)=%([^\s,]+)", op.attributes)
            if op.kind == "while":
                scope = field(r'op_name="([^"]*)"', op.attributes)
                inner = next((label for mark, label in _PHASES.items() if mark in scope), phase)
                turns = launches * (loop_turns(op.attributes, occupancy) or 1)
                for part in (field(r"condition=%([^\s,]+)", op.attributes), called):
                    yield from self.kernels(occupancy, part, turns, inner)
            elif op.kind == "conditional":
                branches = [own for own in re.findall(r"%([^\s,}]+)", op.attributes) if own in self._computations]
                sides = [list(self.kernels(occupancy, branch, launches, phase)) for branch in branches]
                yield from max(sides, key=lambda side: sum(kernel.launches * kernel.bytes for kernel in side))
            elif op.kind in ("async-start", "call"):
                yield from self.kernels(occupancy, called, launches, phase)
            elif op.kind in ("fusion", "fusion-start"):
                fused = self._computations[called]
                yield Kernel(op.name, phase, self._part([op, *fused.values()]), launches, _moved(fused), _flops(fused))
            elif op.kind not in _NO_KERNEL and not op.kind.endswith("-done"):
                moved = op.bytes + sum(_operand(computation, operand).bytes for operand in op.operands)
                yield Kernel(op.name, phase, self._part([op]), launches, moved, _flops({op.name: op}, computation))

    def _part(self, ops: Iterable[Instruction]) -> str:
        """The one from which most of its instructions come."""
        votes = Counter[str]()
        for op in ops:
            frame, stack = field(r"stack_frame_id=(\d+)", op.attributes), field(r'op_name="([^"]*)"', op.attributes)
            while frame in self._frames:
                file, frame = self._frames[frame]
                stack += f" {file}"
            votes.update([part for part, mark in _PARTS.items() if re.search(mark, stack)][:1])
        return max(votes, key=votes.__getitem__, default="other")


def _operand(computation: Computation, reference: str) -> Instruction:
    """XLA writes an element of a tuple as `name#index`, and one of a nested tuple as `name#index#index`."""
    name, *path = reference.split("#")
    op = computation[name]
    arrays = re.sub(r"\{[^}]*\}|/\*.*?\*/", "", op.type)  # without layouts and comments
    element = ast.literal_eval(re.sub(r"(\w+\[[\d,]*\])", r"'\1'", arrays).replace("(", "[").replace(")", "]"))
    for index in path:
        element = element[int(index)]
    return replace(op, type=str(element))


def _moved(fused: Computation) -> float:
    """A fusion reads only the slices that it takes, and updates a slice in place."""
    root = [*fused.values()][-1]
    shares = defaultdict[str, dict[str, float]](dict, {root.name: {"all": 1}})  # of each array, by the slice taken
    for op in reversed(fused.values()):
        for place, name in enumerate(op.operands):
            if place == 0 and op.kind in ("slice", "dynamic-slice", "gather"):
                share = min(1, sum(shares[op.name].values())) * op.bytes / max(fused[name].bytes, 1)
                shares[name][field(r"slice=(\{.*?\})", op.attributes) or op.name] = share
            elif place or op.kind not in _IN_PLACE:
                shares[name] |= shares[op.name]

    def written(op: Instruction) -> int:
        if op.kind in ("tuple", "bitcast"):
            return sum(written(fused[name]) for name in op.operands)
        return fused[op.operands[_IN_PLACE[op.kind]]].bytes if op.kind in _IN_PLACE else op.bytes

    read = (op.bytes * min(1, sum(shares[op.name].values())) for op in fused.values() if op.kind == "parameter")
    return sum(read) + written(root)


def _flops(ops: Computation, around: Computation | None = None) -> Counter[str]:
    """Of `dot` instructions, and of calls to cuBLAS, which name their contracted axes in JSON."""
    flops = Counter[str]()
    for op in ops.values():
        if axes := field(r'lhs_contracting_dim\w+(?:=\{|":\[)([\d,"]+)', op.attributes):
            left = _operand(around or ops, op.operands[0])
            depth = math.prod(left.shape[axis] for axis in _numbers(axes))
            flops[left.type.split("[")[0]] += 2 * math.prod(op.shape) * depth
    return flops


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
