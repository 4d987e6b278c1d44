"""Rewrites an exported ONNX graph: int8 weights, and the preprocessing as its first nodes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from manipt.data.transforms import EvalTransform

# The consecutive weights that share a scale. The scales add 2 / BLOCK_SIZE bytes per weight.
BLOCK_SIZE = 64
PRODUCT_OPERATORS = ("MatMul", "Gemm", "Conv", "Transpose")  # The last precedes a product.
# The attributes with which Resize computes Pillow's filters.
RESIZE_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1},
    "bilinear": {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    "nearest": {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
}


class _GraphPrefix:
    """Builds nodes that compute one of a graph's inputs or initializers."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._nodes: list[ir.Node] = []

    def add(self, operator: str, *inputs: object, **attributes: Any) -> ir.Value:
        """Append a node and return its output. An input that is no value becomes a constant."""
        values = [
            item
            if item is None or isinstance(item, ir.Value)
            else self.add("Constant", value=ir.tensor(np.asarray(item)))
            for item in inputs
        ]
        self._nodes.append(ir.node(operator, values, attributes))
        return self._nodes[-1].outputs[0]

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Insert the nodes at the start of the graph, and make the users of `old` read `new`."""
        self._graph.insert_before(self._graph[0], self._nodes)
        old.replace_all_uses_with(new)


def quantize_weights(graph: ir.Graph, encoder_shapes: Iterable[Sequence[int]]) -> None:
    """Store the encoders' matrices as int8, with an fp16 scale per block.

    The arithmetic stays in fp32: the graph restores the weights from constants when it is loaded.

    Args:
        graph: The graph to modify.
        encoder_shapes: The shapes of the encoders' parameters. Tensors of other shapes, such as a
            kernel head's coefficients, stay as they are.
    """
    # The exporter may have transposed a matrix.
    shapes = {tuple(sorted(shape)) for shape in encoder_shapes if len(shape) > 1}
    for name, value in list(graph.initializers.items()):
        assert value.const_value is not None
        weights = value.const_value.numpy()
        # Position embeddings are added, and their outliers would cause most of the error.
        is_factor = any(node.op_type in PRODUCT_OPERATORS for node in value.consumers())
        is_of_encoder = tuple(sorted(weights.shape)) in shapes
        if not (is_factor and is_of_encoder and weights.dtype == np.float32):
            continue
        blocks = weights.reshape(-1, np.gcd(weights.size, BLOCK_SIZE))
        # The scale is that of the range from -1 to 1, which keeps it far from fp16's underflow.
        scales = np.abs(blocks).max(1, keepdims=True).clip(min=1e-4).astype(np.float16)
        integers = (blocks / scales * 127).round().clip(-127, 127).astype(np.int8)
        prefix = _GraphPrefix(graph)
        factors = []
        for suffix, array in (("int8", integers), ("scales", scales)):
            stored = ir.val(f"{name}.{suffix}", const_value=ir.tensor(array))
            graph.register_initializer(stored)
            factors.append(prefix.add("Cast", stored, to=ir.DataType.FLOAT))
        restored = prefix.add("Mul", factors[0], prefix.add("Div", factors[1], np.float32(127)))
        prefix.replace(value, prefix.add("Reshape", restored, weights.shape))
        del graph.initializers[name]


def prepend_preprocessing(
    graph: ir.Graph, transform: EvalTransform, mean: Sequence[float], std: Sequence[float]
) -> None:
    """Replace the input by `image`: uint8 RGB of shape [batch, height, width, 3], of any size.

    Args:
        graph: A graph whose one input is normalised pixels.
        transform: The resizing and cropping to reproduce.
        mean: The per-channel mean of the normalisation.
        std: Its per-channel standard deviation.
    """
    (pixels,) = graph.inputs
    image = ir.val("image", ir.DataType.UINT8, ["batch", "height", "width", 3])
    prefix = _GraphPrefix(graph)
    add, size = prefix.add, np.float64(transform.size)

    edges = add("Cast", add("Shape", image, start=1, end=3), to=ir.DataType.DOUBLE)
    if transform.resize_mode == "shortest":
        edges = add("Floor", add("Div", add("Mul", edges, size), add("ReduceMin", edges)))
    elif transform.resize_mode == "longest":
        ratio = add("Div", add("ReduceMax", edges), size)
        edges = add("Max", add("Round", add("Div", edges, ratio)), 1.0)
    else:
        edges = add("Identity", [size, size])

    x = add("Cast", add("Transpose", image, perm=[0, 3, 1, 2]), to=ir.DataType.FLOAT)
    lengths = add("Cast", edges, to=ir.DataType.INT64)
    for axis in (3, 2):  # Pillow resizes the width first, and rounds to bytes after each pass.
        length = add("Gather", lengths, [axis - 2])
        attributes = RESIZE_ATTRIBUTES[transform.interpolation]
        x = add("Resize", x, None, None, length, axes=[axis], **attributes)
        x = add("Clip", add("Round", x), np.float32(0), np.float32(255))

    # A negative padding crops. The rounding of odd margins is that of `EvalTransform`.
    margins = add("Sub", size, edges)
    rounding = "Floor" if transform.resize_mode == "longest" else "Round"
    before = add(rounding, add("Div", margins, 2.0))
    pads = add("Concat", before, add("Sub", margins, before), axis=0)
    x = add("Pad", x, add("Cast", pads, to=ir.DataType.INT64), None, [2, 3])

    offsets, scales = (255 * np.float32(values).reshape(3, 1, 1) for values in (mean, std))
    prefix.replace(pixels, add("Div", add("Sub", x, offsets), scales))
    graph.inputs[0] = image
