"""Turns pairs of an output and the input that it feeds into the state of a stream.

`sizes` finds what each starts as, `batch` its axis of items, and `history` what a call does to it.
All three read the graph through `flow`. `growth` then lets caches grow in place.
"""

from dataclasses import replace

from tilewright.ir.builder import Builder
from tilewright.ir.graph import Node, expect
from tilewright.ir.program import Program, spec_of
from tilewright.passes.context import Context
from tilewright.passes.state.batch import Batch
from tilewright.passes.state.flow import Flow, Pair
from tilewright.passes.state.growth import Growth
from tilewright.passes.state.history import History
from tilewright.passes.state.sizes import FirstSizes
from tilewright.runtime.edges import PLAIN
from tilewright.runtime.executable import Port
from tilewright.runtime.state import State


def hold_state(program: Program, context: Context) -> None:
    if not program.pairs:
        return
    interface, context.has_state = program.interface, True
    ports = {x.spec.name: x for x in (*interface.inputs, *interface.outputs)}
    for name in (*program.pairs, *program.pairs.values()):
        expect(ports[name].edge == PLAIN, f"state: '{name}' is a {ports[name].type}, not a tensor")
    flow = Flow(program)
    sizes = FirstSizes(flow)
    batch, b = Batch(flow, sizes), Builder(program.graph)
    flags: dict[Node, str] = {}

    def describe(pair: Pair) -> State:
        history = History(flow, pair, sizes.start(pair))
        growing, flag = sizes.growing_axis(pair), history.keeping(b)
        return State(
            pair.input,
            pair.output,
            pair.past.dtype.name,
            sizes.start(pair),
            batch.axis_of(pair),
            growing,
            steady=history.is_steady,
            appends=growing is not None and history.appends(growing),
            shared=batch.is_shared(pair),
            kept_if=flags.setdefault(flag, f"{pair.input} is kept") if flag else None,
        )

    states = list(map(describe, flow.pairs))
    growth = Growth(program, flow, sizes, context)
    states = growth.apply(states, {name: flag for flag, name in flags.items()})
    ports |= {name: Port(spec_of(name, program.inputs[name])) for name in growth.inputs}
    inputs = dict.fromkeys([*(x.spec.name for x in interface.inputs), *growth.inputs])
    outputs = [x for x in interface.outputs if x.spec.name not in program.pairs]
    first = len(flow.outputs) - len(states)
    program.declared = replace(
        interface,
        inputs=tuple(ports[name] for name in inputs),
        outputs=(*outputs, *map(Port, program.output_specs[first:])),
        state=tuple(states),
        shares_steps=True,
    )
    program.pairs = {}
