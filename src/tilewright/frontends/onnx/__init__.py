"""Reads ONNX models.

`files` loads the model and its tensors, `coverage` refuses what has no definition, `ports` declares
the inputs under some `assumptions`, and `scope` walks the graph, handing each node to its function
under `operators/`.
"""

from collections.abc import Iterator, Mapping, Sequence

import onnx

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends import Source
from tilewright.frontends.common.errors import located
from tilewright.frontends.onnx.assumptions import Assumptions, Failure, next_verdicts
from tilewright.frontends.onnx.coverage import Definitions, opsets_of
from tilewright.frontends.onnx.files import ModelFile
from tilewright.frontends.onnx.names import source_names
from tilewright.frontends.onnx.node import Model
from tilewright.frontends.onnx.ports import Inputs, declaration, hinted_port, outputs_of
from tilewright.frontends.onnx.reach import needed, occasions
from tilewright.frontends.onnx.scope import GraphScope
from tilewright.frontends.onnx.statement import statement_of
from tilewright.frontends.onnx.values import Value
from tilewright.frontends.outputs import pairs_of, subscripted, wanted_with_state
from tilewright.frontends.values import CallNeededError, ValuesNeededError
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Node, expect
from tilewright.ir.origins import aliases_of
from tilewright.ir.program import Program
from tilewright.options import ByNode, Options, Shapes
from tilewright.runtime import guards
from tilewright.runtime.edges import Absent
from tilewright.runtime.executable import Interface
from tilewright.runtime.guards import Fed, Request

__all__ = ["Reader", "read"]

FIRST_OVERRIDABLE = 4
"""Before this version of the format, every initialiser had to be listed among the inputs."""


def read(source: Source, shapes: Shapes | None = None, call: Request | None = None) -> Program:
    return Reader(source, Options(shapes=shapes or {})).program(call)


class Reader:
    """A loaded model, from which a program can be built for any call.

    With `copy`, it reads its files at once, and never again.
    """

    def __init__(self, source: Source, options: Options, copy: bool = False) -> None:
        self._file = ModelFile(source, options.data_folder, options.weights)
        self._options = options
        with located(self._file.label):
            expect(
                options.function is None,
                f"an ONNX model has one graph, so function '{options.function}' cannot be chosen",
            )
            self._proto = self._file.load(copy)
            self.data_files = self._file.versions
            self._definitions = Definitions(self._proto, options.operators)
            graph = self._proto.graph
            weights = {x.name for x in graph.initializer}
            weights |= {x.values.name for x in graph.sparse_initializer}
            self._declared, self._initializers = {}, {}
            for x in graph.input:
                with located(f"input '{x.name}'"):
                    if x.name not in weights:
                        self._declared[x.name] = declaration(x.type)
                    elif self._proto.ir_version >= FIRST_OVERRIDABLE and x.HasField("type"):
                        self._initializers[x.name] = declaration(x.type)
            outputs = [x.name for x in graph.output]
            inner = (
                [name for x in graph.node for name in x.output if name] if options.outputs else []
            )
            self._pairs = pairs_of(options.state, list(self._declared), outputs)
            self._wanted = wanted_with_state(options.outputs, self._pairs, outputs, inner)
            self._nodes = needed(graph, {*self._wanted}) if options.outputs else graph.node
            self._definitions.require_all(self._nodes, opsets_of(self._proto))
            if isinstance(options.precision, ByNode):
                names = source_names(graph.node, self._definitions)
                options.precision.require_matches(x for name in names for x in aliases_of(name))
            whole = {name for name, subscript in self._wanted.items() if not subscript}
            self._statement = statement_of(self._proto, whole)
            # A stream settles its state's sizes by their names.
            is_loose = not (options.strict or self._pairs)
            self._occasions = occasions(self._nodes, self._declared) if is_loose else None

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self._proto.metadata_props}

    def declared_interface(self) -> Interface:
        """As the file has it."""
        declared = {x.name: x for x in self._proto.graph.output}
        outputs = (declared.get(name, onnx.ValueInfoProto(name=name)) for name in self._wanted)
        return Interface(
            tuple(x.port(name) for name, x in self._declared.items()),
            tuple(map(hinted_port, outputs)),
            tuple(x.port(name) for name, x in self._initializers.items()),
            statement=self._statement,
        )

    def program(self, call: Request | None = None, failures: Sequence[Failure] = ()) -> Program:
        """One whose guards `call` passes. `failures` are those of the variants it has tried."""
        deciding: list[str] = []
        """The inputs whose values are compiled in."""
        with located(self._file.label):
            verdicts, first_error = next_verdicts(failures), None
            while True:
                assumed = Assumptions(
                    call, failures, verdicts, self._options.strict, self._occasions
                )
                try:
                    return self._read(assumed, deciding)
                except CallNeededError as error:
                    if self._pairs:
                        problem = f"a model with state needs fixed ranks, and {error}"
                        raise UnsupportedError(problem) from None
                    further = error.inputs if isinstance(error, ValuesNeededError) else ()
                    if call is None or {*further} <= {*deciding}:
                        raise
                    deciding += [name for name in further if name not in deciding]
                except Error as error:
                    # The rest of the graph may make sense only for the other rank.
                    first_error = first_error or error
                    if not assumed.guesses:
                        raise first_error from None
                    claim, truth = assumed.guesses.popitem()
                    verdicts = {**verdicts, claim: not truth}

    def _read(self, assumed: Assumptions, deciding: Sequence[str]) -> Program:
        b, fed = Builder(), assumed.call.fed if assumed.call else frozenset()
        declared = {name: x.content if name in fed else x for name, x in self._declared.items()}
        declared |= {name: x for name, x in self._initializers.items() if name in fed}
        if self._initializers or any(isinstance(x.edge, Absent) for x in self._declared.values()):
            assumed.guards[Fed(tuple(sorted(fed)))] = None
        inputs = Inputs(b, declared, self._options.shapes, assumed)
        names = {x: name for name, x in inputs.values.items() if isinstance(x, Node)}
        given = inputs.values | dict(_compiled_in(b, inputs.values, deciding, assumed))
        state = frozenset(x for x, name in names.items() if name in self._pairs.values())
        model = Model(self._file, names, assumed, state)
        scope = GraphScope(model, self._definitions, b.graph, opsets_of(self._proto))
        scope.build(self._proto.graph, self._nodes, given)
        results = {name: scope.value(name) for name in self._wanted}
        cut = {name: results[name] for name, subscript in self._wanted.items() if subscript}
        tensors = {name: x for name, x in cut.items() if isinstance(x, Node)}
        expect(len(tensors) == len(cut), "outputs: only a tensor of numbers takes an index")
        outputs, ports = outputs_of(b, results | subscripted(b, tensors, self._wanted))
        initializers = tuple(x.port(name) for name, x in self._initializers.items())
        interface = Interface(
            (*inputs.ports,),
            (*ports,),
            initializers,
            (*model.vocabulary,),
            statement=self._statement,
        )
        return Program(
            b.finish(*outputs.values()),
            inputs.types,
            list(outputs),
            self.metadata,
            interface,
            tuple(assumed.guards),
            self.data_files,
            pairs=self._pairs,
        )


def _compiled_in(
    b: Builder, inputs: Mapping[str, Value], names: Sequence[str], assumed: Assumptions
) -> Iterator[tuple[str, Node]]:
    """These inputs as constants. They stay declared."""
    for name in names:
        tensor = inputs[name]
        assert assumed.call and isinstance(tensor, Node)
        value = assumed.call.arrays[name]
        assumed.guards[guards.Value.of(name, value)] = None
        with located(f"input '{name}'"):
            b.conform(tensor, value.shape)
        yield name, b.constant(value.copy())
