"""The actor's network as ONNX operators. Each function mirrors one module of `jaxrl.policy`."""

from collections.abc import Callable, Collection, Mapping

import jax
import numpy as np
import onnx
from gymnasium import spaces
from numpy.typing import DTypeLike
from onnx import compose, version_converter

from jaxrl.arrays.moments import Moments
from jaxrl.errors import ConfigError
from jaxrl.exports.interface import BATCH, Shape
from jaxrl.exports.onnx.graph import Graph
from jaxrl.policy import encoders
from jaxrl.policy.distribution import FORBIDDEN
from jaxrl.policy.inputs import ATTENTION, CNN, OBS_LIMIT, Input, dead_zone, obs_factor
from jaxrl.policy.layers import NORM_EPSILON
from jaxrl.policy.memory.gated import GRU, LSTM, Gated
from jaxrl.policy.memory.linear import MinGRU, Traces
from jaxrl.policy.model import Model, Weights
from jaxrl.policy.pointers import ABSENT, SCALE, WIDTH, Pointers
from jaxrl.policy.users import UsersEncoder, UsersMemory
from jaxrl.slots.spaces import shape_of, size_of

_Function = Callable[[jax.Array], jax.Array]
_ADVICE = "--format stablehlo takes any module."


class UsersModules:
    """A user's modules, converted by jax2onnx and spliced into the graph.

    Each leaves a gap in the graph, from an extra output to an extra input, which `fill` closes.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._converted: list[onnx.ModelProto] = []

    def encode(self, x: str, part: Input, module: UsersEncoder) -> str:
        shape: Shape = (BATCH, *part.prepared_shape)
        if part.is_sequence:
            shape = (BATCH, f"own_entities_{len(self._converted)}", shape[-1])
        dtype = np.float32 if isinstance(part.space, spaces.Box) else np.int32
        return self._gap(part.encoder, module, x, shape, dtype, module.size)

    def memory_step(self, cell: UsersMemory, x: str, state: str) -> tuple[str, str]:
        def step(joined: jax.Array) -> jax.Array:
            return jax.numpy.concatenate(cell.step(joined[:, : cell.size], joined[:, cell.size :]), axis=1)

        g, end = self._graph, cell.size + cell.width
        both = self._gap(cell.reference, step, g.join([state, x]), (BATCH, cell.size + cell.inputs), np.float32, end)
        return g.columns(both, 0, cell.size), g.columns(both, cell.size, end)

    def _gap(self, reference: str, function: _Function, x: str, shape: Shape, dtype: DTypeLike, size: int) -> str:
        converted = compose.add_prefix(_convert(reference, function, shape, dtype), f"own_{len(self._converted)}/")
        self._converted.append(converted)
        self._graph.output(converted.graph.input[0].name, self._graph.cast(x, dtype), shape, dtype)
        return self._graph.input(converted.graph.output[0].name, (BATCH, size), np.float32)

    def fill(self, model: onnx.ModelProto) -> onnx.ModelProto:
        if not self._converted:
            return model
        first = self._converted[0]
        model = version_converter.convert_version(
            model, max(opset.version for opset in first.opset_import if not opset.domain)
        )
        model.ir_version, graph = first.ir_version, model.graph
        for converted in self._converted:
            source, result = converted.graph.input[0].name, converted.graph.output[0].name
            graph.output.remove(next(tensor for tensor in graph.output if tensor.name == source))
            graph.input.remove(next(tensor for tensor in graph.input if tensor.name == result))
            # Right after the node that feeds them, so that each node still follows those that it reads from.
            feeder = next(position for position, node in enumerate(graph.node) if source in node.output)
            for position, node in enumerate(converted.graph.node, feeder + 1):
                graph.node.insert(position, node)
            graph.initializer.extend(converted.graph.initializer)
        return model


def _convert(reference: str, module: _Function, shape: Shape, dtype: DTypeLike) -> onnx.ModelProto:
    try:
        import jax2onnx
    except ImportError:
        raise ConfigError(
            f"{reference} is your own module, and converting it to ONNX needs: pip install jax2onnx. {_ADVICE}"
        ) from None
    sizes = jax.export.symbolic_shape(",".join(map(str, shape)))
    try:
        return jax2onnx.to_onnx(lambda part: module(part), [jax.ShapeDtypeStruct(sizes, dtype)])
    except Exception as error:  # an unsupported operation can raise any type of error
        reason = (str(error).splitlines() or [type(error).__name__])[0][:300]
        raise ConfigError(f"jax2onnx could not convert {reference} ({reason}). {_ADVICE}") from None


def actor(
    g: Graph,
    model: Model,
    weights: Weights,
    obs: Mapping[str, str],
    memory: str,
    users: UsersModules,
    pictures: Collection[str] = (),
) -> tuple[str, str]:
    """The logits followed by the means, and the new memory. `pictures` are the parts that come as a Conv takes them."""
    network = model.network(weights)
    encoder, cell, features, prepared = network.tower.encoder, network.tower.cell, [], {}
    for (name, _), module in zip(encoder.ranks, encoder.parts, strict=True):
        part = model.inputs[name]
        x = _as_picture(g, obs[name], part) if part.form == CNN and name not in pictures else obs[name]
        x = prepared[name] = _prepare(g, x, part, weights.obs_moments.get(name))
        if isinstance(module, UsersEncoder):
            x = users.encode(g.op("Transpose", x, perm=[0, 2, 3, 1]) if part.form == CNN else x, part, module)
        else:
            x = _encode(g, x, part, module)
        features.append(x)
    x, goal = g.join(features), encoder.goals and g.join([features[index] for index in encoder.goals])
    for number, layer in enumerate(encoder.layers):
        x = _layer_norm(g, g.dense(x, layer), layer.out_features) if encoder.has_norm else g.dense(x, layer)
        x = g.op("Relu", g.op("Mul", x, g.op("Add", g.dense(goal, encoder.film[number]), 1.0)) if goal else x)
    if cell is not None:
        if isinstance(cell, UsersMemory):
            memory, output = users.memory_step(cell, x, memory)
        else:
            memory, output = _MEMORIES[type(cell)](g, cell, x, memory)
        x = _add_uneven(g, x, encoder.size, output, cell.width) if encoder.layers else output
    outputs = g.dense(g.op("Relu", g.dense(x, network.actor.hidden)), network.actor.output)
    if network.pointers:
        outputs = _pointers(g, network.pointers, prepared, x, outputs, network.actor.output.out_features)
    return outputs, memory


def mask_scores(g: Graph, scores: str, allowed: str) -> str:
    """`FORBIDDEN` where `allowed` is 0, and the scores where it is 1."""
    return g.op("Add", g.op("Mul", scores, allowed), g.affine(allowed, -FORBIDDEN, FORBIDDEN))


def channels_last(g: Graph, picture: str, shape: tuple[int, ...]) -> str:
    """`[batch, pixel, channel]`, for a `shape` with its channels last.

    A Transpose of four axes beside a Conv would make Barracuda take the whole graph for one of TensorFlow's.
    """
    return g.op("Transpose", g.reshape(picture, -1, shape[2], shape[0] * shape[1]), perm=[0, 2, 1])


def one_plane(g: Graph, x: str) -> str:
    """`[batch, 1, row, column]`. Barracuda would take a Reshape to that for a Transpose of four axes."""
    return g.op("Unsqueeze", x, axes=[1])


def _as_picture(g: Graph, x: str, part: Input) -> str:
    order, (height, width, channels) = [*part.axes[2:], *part.axes[:2]], part.prepared_shape
    x = g.cast(x, np.float32)
    x = x if order == sorted(order) else g.op("Transpose", x, perm=[0, *(1 + axis for axis in order)])
    if len(order) == 2:
        return one_plane(g, x)
    return x if len(order) == 3 else g.reshape(x, 0, channels, height, width)


def _layer_norm(g: Graph, x: str, width: int) -> str:
    def mean(x: str) -> str:
        return g.op("Div", g.op("ReduceSum", x, axes=[1]), float(width))

    centred = g.op("Sub", x, mean(x))
    return g.op("Div", centred, g.op("Sqrt", g.op("Add", mean(g.op("Mul", centred, centred)), NORM_EPSILON)))


def _add_uneven(g: Graph, x: str, x_width: int, y: str, y_width: int) -> str:
    if x_width == y_width:
        return g.op("Add", x, y)
    (shared, narrow), (width, wide) = sorted([(x_width, x), (y_width, y)])
    return g.join([g.op("Add", narrow, g.columns(wide, 0, shared)), g.columns(wide, shared, width)])


def _prepare(g: Graph, x: str, part: Input, moments: Moments | None) -> str:
    if not isinstance(part.space, spaces.Box):
        return x
    shape = shape_of(part.space)
    values = x = g.cast(x, np.float32)
    if part.is_sequence:
        values = g.columns(x, 0, shape[-1] - 1, axis=2)
    if moments is not None:
        mean, factor, zone = map(np.asarray, (moments.mean, obs_factor(moments, part.least_spread), dead_zone(moments)))
        if part.form == CNN:
            mean, factor, zone = (array.reshape(1, -1, 1, 1) for array in (mean, factor, zone))
        centred = g.op("Sub", values, mean)
        values = g.op("Clip", g.op("Mul", centred, factor), min=-OBS_LIMIT, max=OBS_LIMIT)
        if zone.any():
            values = g.op("Mul", values, g.is_positive(g.op("Sub", g.op("Abs", centred), zone)))
    elif part.space.dtype == np.uint8:
        values = g.op("Div", values, float(max(part.space.high.max(), 1)))
    if part.form != ATTENTION:
        return values
    present = g.is_positive(g.op("ReduceSum", g.op("Abs", x), axes=[2]))
    return g.join([g.op("Mul", values, present), present], axis=2)


def _encode(g: Graph, x: str, part: Input, module: encoders.PartEncoder) -> str:
    match module:
        case encoders.OneHot():
            chosen = g.op("Gather", g.reshape(x, -1, size_of(part.space)), np.array(module.sources), axis=1)
            return g.cast(g.op("Equal", chosen, np.array(module.values)), np.float32)
        case encoders.Embedding():
            rows = g.op("Add", g.reshape(x, -1, size_of(part.space)), np.array(module.offsets))
            x = g.op("Gather", module.table[...], rows)
        case encoders.Cnn():
            x = _cnn(g, x, part.prepared_shape, module)
        case encoders.Attention():
            return _attention(g, x, part.prepared_shape[-1], module)
    return g.cast(g.reshape(x, -1, module.size), np.float32)


def _cnn(g: Graph, x: str, shape: tuple[int, ...], module: encoders.Cnn) -> str:
    for layer in module.layers:
        if isinstance(layer, encoders.Residual):
            x = g.op("Add", x, _convolve(g, g.op("Relu", _convolve(g, x, shape, layer.hidden)), shape, layer.output))
        else:
            x = _convolve(g, x, shape, layer)
        x, shape = g.op("Relu", x), layer.shape
    return channels_last(g, x, shape)


def _convolve(g: Graph, x: str, shape: tuple[int, ...], layer: encoders.Convolution) -> str:
    stride, (*sides, channels) = layer.stride, shape
    padding, window = layer.geometry(sides)
    # Its rows run over the window's blocks, then over the pixels of a block, then over the channels.
    kernel = np.reshape(layer.mix.kernel[...], (*window, stride, stride, channels, -1)).transpose(5, 4, 0, 2, 1, 3)
    size = [side * stride for side in window]
    options = {"kernel_shape": size, "strides": [stride] * 2, "pads": np.transpose(padding).ravel().tolist()}
    return g.op("Conv", x, kernel.reshape(-1, channels, *size), layer.mix.biases, **options)


def _attention(g: Graph, entities: str, features: int, module: encoders.Attention) -> str:
    present = g.columns(entities, features - 1, features, axis=2)
    embedded = g.op("Relu", g.dense(entities, module.embed))
    scores = mask_scores(g, g.dense(embedded, module.score), present)
    powers = g.op("Exp", g.op("Sub", scores, g.op("ReduceMax", scores, axes=[1])))
    weights = g.op("Mul", g.op("Div", powers, g.op("ReduceSum", powers, axes=[1])), present)
    values = g.reshape(g.dense(embedded, module.value), 0, 0, module.HEADS, module.HEAD_WIDTH)
    pooled = g.op("ReduceSum", g.op("Mul", g.reshape(weights, 0, 0, module.HEADS, 1), values), axes=[1])
    count = g.op("ReduceSum", present, axes=[1], keepdims=0)
    return g.join([g.reshape(pooled, -1, module.size - 1), g.op("Log", g.op("Add", count, 1.0))])


def _pointers(g: Graph, module: Pointers, obs: Mapping[str, str], features: str, outputs: str, width: int) -> str:
    def first(values: str, count: int) -> str:
        return g.columns(g.op("Pad", values, pads=[0, 0, 0, count]), 0, count)

    layers = dict(zip(module.lists, module.embed, strict=True))
    keys = {name: g.op("Relu", g.dense(obs[name], embed)) for name, embed in layers.items()}
    hidden, pieces, done = g.op("Relu", g.dense(features, module.hidden)), [], 0
    for pointer, layer in zip(module.plan, module.output, strict=True):
        both, flag = g.dense(hidden, layer), layers[pointer.entities].in_features - 1
        query = g.reshape(g.op("Mul", g.columns(both, 0, WIDTH), SCALE), -1, 1, WIDTH)
        scores = g.op("ReduceSum", g.op("Mul", keys[pointer.entities], query), axes=[2], keepdims=0)
        present = g.op("ReduceSum", g.columns(obs[pointer.entities], flag, flag + 1, axis=2), axes=[2], keepdims=0)
        if module.is_guessed and pointer.is_open:
            is_longer = g.is_positive(g.op("Sub", g.op("ReduceSum", present, axes=[1]), float(pointer.size)))
            present = g.op("Mul", present, g.op("Sub", 1.0, is_longer))
        scores, present = first(scores, pointer.rows), first(present, pointer.rows)
        ordinary = g.columns(outputs, pointer.start, pointer.start + pointer.rows)
        if module.is_guessed:
            by_position = g.columns(both, WIDTH, WIDTH + pointer.rows)
            count = g.op("Max", g.op("ReduceSum", present, axes=[1]), 1.0)
            mean = g.op("Div", g.op("ReduceSum", g.op("Mul", by_position, present), axes=[1]), count)
            scores = g.op("Add", scores, g.op("Sub", by_position, mean))
        else:
            kept = module.may_be_ordinary(pointer).astype(np.float32)
            ordinary = g.affine(ordinary, kept, (1 - kept) * ABSENT)
        pieces += [g.columns(outputs, done, pointer.start)] if pointer.start > done else []
        pieces.append(_blend(g, present, scores, ordinary))
        done = pointer.start + pointer.rows
    return g.join([*pieces, g.columns(outputs, done, width)] if done < width else pieces)


def _lstm(g: Graph, cell: Gated, x: str, memory: str) -> tuple[str, str]:
    output, state = _split(g, memory, cell.width, 2)
    both = g.op("Add", g.dense(x, cell.project), g.op("MatMul", output, cell.recur[...]))
    write, keep, new, read = _split(g, both, cell.width, 4)
    kept = g.op("Mul", g.op("Sigmoid", g.op("Add", keep, 1.0)), state)
    state = g.op("Add", kept, g.op("Mul", g.op("Sigmoid", write), g.op("Tanh", new)))
    output = g.op("Mul", g.op("Sigmoid", read), g.op("Tanh", state))
    return g.join([output, state]), output


def _gru(g: Graph, cell: Gated, x: str, memory: str) -> tuple[str, str]:
    projected = _split(g, g.dense(x, cell.project), cell.width, 3)
    recurred = _split(g, g.op("MatMul", memory, cell.recur[...]), cell.width, 3)
    reset = g.op("Sigmoid", g.op("Add", projected[0], recurred[0]))
    keep = g.op("Sigmoid", g.op("Add", g.op("Add", projected[1], recurred[1]), 1.0))
    new = g.op("Tanh", g.op("Add", projected[2], g.op("Mul", reset, recurred[2])))
    state = _blend(g, keep, memory, new)
    return state, state


def _mingru(g: Graph, cell: MinGRU, x: str, memory: str) -> tuple[str, str]:
    x, states = x if cell.project is None else g.dense(x, cell.project), []
    for layer, before in zip(cell.layers, _split(g, memory, cell.width, len(cell.layers)), strict=True):
        new, keep, read = _split(g, g.dense(x, layer), cell.width, 3)
        states.append(_blend(g, g.op("Sigmoid", keep), before, new))
        x = _blend(g, g.op("Sigmoid", read), states[-1], x)
    return g.join(states), x


def _traces(g: Graph, cell: Traces, x: str, memory: str) -> tuple[str, str]:
    x, states, eigenvalues = x if cell.project is None else g.dense(x, cell.project), [], cell.eigenvalues
    parts = _split(g, memory, cell.width, 2 * len(cell.writers))
    for writer, reader, real, imaginary in zip(cell.writers, cell.readers, parts[::2], parts[1::2], strict=True):
        rotated = g.op("Sub", g.op("Mul", real, eigenvalues.real), g.op("Mul", imaginary, eigenvalues.imag))
        imaginary = g.op("Add", g.op("Mul", real, eigenvalues.imag), g.op("Mul", imaginary, eigenvalues.real))
        states.append(g.join([g.op("Add", rotated, g.op("Mul", g.dense(x, writer), cell.gain)), imaginary]))
        x = g.op("Add", x, g.op("Relu", g.dense(states[-1], reader)))
    return g.join(states), x


def _blend(g: Graph, gate: str, x: str, rest: str) -> str:
    return g.op("Add", g.op("Mul", gate, x), g.op("Mul", g.op("Sub", 1.0, gate), rest))


def _split(g: Graph, x: str, width: int, count: int) -> list[str]:
    return [g.columns(x, index * width, (index + 1) * width) for index in range(count)]


# Each returns the new state and the outputs.
_MEMORIES: dict[type, Callable[..., tuple[str, str]]] = {LSTM: _lstm, GRU: _gru, MinGRU: _mingru, Traces: _traces}
