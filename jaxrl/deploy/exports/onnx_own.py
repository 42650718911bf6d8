"""A user's own encoders in ONNX: converted by jax2onnx, and set into the graph that we write ourselves."""

from typing import Any

import jax
import numpy as np
import onnx
from gymnasium import spaces
from onnx import compose, version_converter

from jaxrl.deploy.exports.interface import BATCH
from jaxrl.deploy.exports.onnx_graph import Graph
from jaxrl.errors import ConfigError
from jaxrl.policy.inputs import Input

_INSTEAD = "--format stablehlo takes any encoder."


class OwnEncoders:
    """Each leaves a gap in the graph, from an extra output to an extra input, which `fill` closes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._converted: list[onnx.ModelProto] = []

    def __call__(self, x: str, part: Input, module: Any) -> str:
        shape: tuple[Any, ...] = (BATCH, *part.prepared_shape)
        if part.is_sequence:
            shape = (BATCH, f"own_entities_{len(self._converted)}", shape[-1])
        dtype = np.float32 if isinstance(part.space, spaces.Box) else np.int32
        own = compose.add_prefix(_convert(part.encoder, module, shape, dtype), f"own_{len(self._converted)}/")
        self._converted.append(own)
        self._graph.output(own.graph.input[0].name, self._graph.cast(x, dtype), shape, dtype)
        return self._graph.input(own.graph.output[0].name, (BATCH, module.size), np.float32)

    def fill(self, model: onnx.ModelProto) -> onnx.ModelProto:
        if not self._converted:
            return model
        first = self._converted[0]
        model = version_converter.convert_version(
            model, max(own.version for own in first.opset_import if not own.domain)
        )
        model.ir_version, graph = first.ir_version, model.graph
        for own in self._converted:
            source, result = own.graph.input[0].name, own.graph.output[0].name
            graph.output.remove(next(tensor for tensor in graph.output if tensor.name == source))
            graph.input.remove(next(tensor for tensor in graph.input if tensor.name == result))
            graph.node.extend(own.graph.node)
            graph.initializer.extend(own.graph.initializer)
        given = {tensor.name for tensor in graph.input} | {tensor.name for tensor in graph.initializer}
        nodes = _in_order(list(graph.node), given | {""})
        del graph.node[:]
        graph.node.extend(nodes)
        return model


def _convert(reference: str, module: Any, shape: tuple[Any, ...], dtype: Any) -> onnx.ModelProto:
    try:
        import jax2onnx
    except ImportError:
        raise ConfigError(
            f"{reference} is your own encoder, and converting it to ONNX needs: pip install jax2onnx. {_INSTEAD}"
        ) from None
    sizes = jax.export.symbolic_shape(",".join(map(str, shape)))
    try:
        return jax2onnx.to_onnx(lambda part: module(part), [jax.ShapeDtypeStruct(sizes, dtype)])
    except Exception as error:  # it raises whatever the operation that it lacks happens to raise
        reason = (str(error).splitlines() or [type(error).__name__])[0][:300]
        raise ConfigError(f"jax2onnx could not convert {reference} ({reason}). {_INSTEAD}") from None


def _in_order(nodes: list[onnx.NodeProto], known: set[str]) -> list[onnx.NodeProto]:
    """Each after those that it reads from. Within each of the joined graphs they already are."""
    ordered: list[onnx.NodeProto] = []
    while nodes:
        waiting = []
        for node in nodes:
            if known.issuperset(node.input):
                known.update(node.output)
                ordered.append(node)
            else:
                waiting.append(node)
        assert len(waiting) < len(nodes)
        nodes = waiting
    return ordered
