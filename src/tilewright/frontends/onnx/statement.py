"""What an ONNX file says of itself, for sessions."""

from collections.abc import Collection, Iterator

import onnx

from tilewright.frontends import Source, check_source
from tilewright.frontends.common.errors import located
from tilewright.frontends.onnx.files import ModelFile, contents_of, tensors_of
from tilewright.runtime.executable import Statement

_NO_VERSION = (1 << 63) - 1
"""As ONNX Runtime gives it."""

_RANDOM = {
    *("Bernoulli", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}


def statement_of(model: onnx.ModelProto, outputs: Collection[str]) -> Statement:
    """`outputs` are those that are given whole."""
    texts = {
        "producer_name": model.producer_name,
        "graph_name": model.graph.name,
        "graph_description": model.graph.doc_string,
        "domain": model.domain,
        "description": model.doc_string,
    }
    fields = [(name, x) for name, x in texts.items() if isinstance(x, str)]  # Or it is not UTF-8.
    version = model.model_version if model.HasField("model_version") else _NO_VERSION
    shapes = (
        (x.name, tuple(map(_size, x.type.tensor_type.shape.dim)))
        for x in model.graph.output
        if x.name in outputs
    )
    graphs, nodes = contents_of(model)
    weights, is_random = tuple(_weight_names(graphs, nodes)), any(map(_may_draw, nodes))
    return Statement((*fields, ("version", version)), tuple(shapes), weights, is_random)


def stored_weights(
    source: Source, folder: str | None
) -> tuple[list[str], dict[str, onnx.TensorProto], bool]:
    """The names of all, the graph's external initialisers, and whether any other is external."""
    check_source(source)
    file = ModelFile(source, folder)
    with located(file.label):
        model = file.load()
    external = [x for x in model.graph.initializer if x.data_location == x.EXTERNAL]
    count = sum(x.data_location == x.EXTERNAL for x in tensors_of(*contents_of(model)))
    return (
        list(_weight_names(*contents_of(model))),
        {x.name: x for x in external},
        count > len(external),
    )


def _may_draw(node: onnx.NodeProto) -> bool:
    return node.op_type in _RANDOM or (node.op_type == "Dropout" and len(node.input) > 2)


def _weight_names(graphs: list[onnx.GraphProto], nodes: list[onnx.NodeProto]) -> Iterator[str]:
    names = [x.name for graph in graphs for x in graph.initializer]
    names += [x.values.name for graph in graphs for x in graph.sparse_initializer]
    names += [name for x in nodes if x.op_type == "Constant" for name in x.output]
    return (name for name in names if name and isinstance(name, str))


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return str(dim.dim_param) or None
