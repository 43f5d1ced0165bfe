"""If, Loop and Scan in generated code, against ONNX Runtime."""

import resource
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.support import assert_compiles_right, floats, parse, run, weights
from tests.runtime.probe import resident_megabytes
from tilewright.frontends.onnx import read
from tilewright.ir import ops
from tilewright.ir.layouts import Pack
from tilewright.passes.context import Context
from tilewright.pipeline import run_passes
from tilewright.targets import find_target

YES, NO = np.array(True), np.array(False)
TRIP = "(int64 i, bool go"


def controls(graph):
    return [x.op for x in graph.nodes() if isinstance(x.op, ops.If | ops.Loop)]


def test_branches_may_differ_in_size_and_pass_values_through():
    model = parse("""(bool c, float[n, 3] x) => (float[?, ?] y, float[?, ?] z) {
        a, unused, z = If(c) <
            then_branch = t () => (p, q, r) {
                p = Concat<axis = 0>(x, x)  q = Neg(x)  r = Identity(x)
            },
            else_branch = e () => (p, q, r) {
                k = NonZero(x)  p = Cast<to = 1>(k)  q = Abs(x)
                r = Constant<value = float[1, 1] {7}>()
            }>
        y = Exp(a)
    }""")
    cases = [(YES, 2), (NO, 2), (YES, 0), (NO, 5)]
    assert_compiles_right(model, *({"c": c, "x": weights(n, 3)} for c, n in cases))


def test_checks_within_a_branch_apply_only_there():
    model = parse("""(bool c, float[n] x) => (float[?] y) <int64[2] s = {2, 2}, int64[1] i = {3}> {
        y = If(c) <
            then_branch = t () => (p) {
                [square] m = Reshape(x, s)  p = Einsum<equation = "ii->i">(m)
            },
            else_branch = e () => (p) { [pick] p = Gather(x, i) }>
    }""")
    feeds = {"c": NO, "x": weights(5)}, {"c": YES, "x": weights(4)}
    compiled = assert_compiles_right(model, *feeds)
    for c, name in ((YES, "square"), (NO, "pick")):
        with pytest.raises(tw.InputError, match=name):
            compiled(c, weights(3))


def test_a_branch_that_cannot_fit_fails_only_if_it_is_taken():
    model = tw.compile(
        parse("""(bool c, float[3] x) => (y) <int64[2] s = {2, 2}> {
            y = If(c) <
                then_branch = t () => (p) { [square] p = Reshape(x, s) },
                else_branch = e () => (p) { p = Neg(x) }>
        }""")
    )
    assert model(NO, [1, 2, 3]).tolist() == [-1, -2, -3]
    with pytest.raises(tw.InputError, match=r"square.*3 elements cannot be reshaped to 4"):
        model(YES, [1, 2, 3])


def test_a_known_condition_inlines_its_branch_and_so_decides_a_rank():
    model = parse("""(float[n] x) => (y) <int64 one = {1}, int64[1] axes = {0}> {
        size = Size(x)
        c = Equal(size, one)
        y = If(c) <
            then_branch = t () => (p) { p = Squeeze(x, axes) },
            else_branch = e () => (p) { p = Identity(x) }>
    }""")
    for size, shape in ((1, ()), (4, (4,))):
        graph = read(model, {"x": (size,)}).graph
        assert not controls(graph) and graph.outputs[0].shape == shape
    assert [tw.compile(model)([1.0] * size).shape for size in (1, 4)] == [(), (4,)]


GROWING = f"""(int64 most, bool start, float[n] x, float limit) => (float[?] y, float[?] sums) {{
    y, sums = Loop(most, start, x) <body = b {TRIP}, float[?] old) => (more, new, sum) {{
        step = Cast<to = 1>(i)
        moved = Add(x, step)
        new = Concat<axis = 0>(old, moved)
        sum = ReduceSum<keepdims = 0>(new)
        more = Less(sum, limit)
    }}>
}}"""


def test_a_loop_grows_what_it_carries_and_stacks_an_unknown_number_of_items():
    cases = [(5, YES, 1e9), (2**63 - 1, YES, 9000), (9, YES, -1), (0, YES, 9), (9, NO, 9)]
    feeds = [
        {"most": np.array(most), "start": start, "x": floats([1, 2, 3]), "limit": floats(limit)}
        for most, start, limit in [*cases, (-3, YES, 9)]
    ]
    assert_compiles_right(parse(GROWING), *feeds)


@pytest.mark.parametrize("optimize", [True, False])
def test_nested_regions_capture_from_every_level_and_may_swap_values(optimize):
    model = parse(f"""(int64 most, float[n] x, float[n] z)
    => (float[?] p, float[?] q, float[?, ?] s) <int64 two = {{2}}, int64 one = {{1}}> {{
        p, q, s = Loop(most, "", x, z) <body = b {TRIP}, float[?] u, float[?] v)
        => (g, v2, w, w2) {{
            g = Identity(go)
            v2 = Identity(v)
            rest = Mod(i, two)
            odd = Equal(rest, one)
            w = If(odd) <
                then_branch = t () => (r) {{
                    r = Loop(i, "", u) <body = c (int64 j, bool on, float[?] a) => (h, sum) {{
                        h = Identity(on)
                        sum = Add(a, z)
                    }}>
                }},
                else_branch = e () => (r) {{ r = Mul(u, x) }}>
            w2 = Identity(w)
        }}>
    }}""")
    feeds = [{"most": np.array(k), "x": weights(n), "z": -weights(n)} for k, n in ((6, 3), (1, 40))]
    assert_compiles_right(model, *feeds, optimize=optimize)


def test_items_must_keep_their_size():
    model = parse(f"""(int64 most, float[n] x) => (y) <int64[1] axes = {{0}}, int64[1] k = {{2}}> {{
        [rows] y = Loop(most, "") <body = b {TRIP}) => (go, item) {{
            start = Unsqueeze(i, axes)
            end = Add(start, k)
            item = Slice(x, start, end)
        }}>
    }}""")
    compiled, x = tw.compile(model), floats([1, 2, 3])
    for runner in (compiled, lambda most, x: run(model, {"most": np.array(most), "x": x})[0]):
        assert runner(2, x).tolist() == [[1, 2], [2, 3]]
        assert runner(0, x).shape == (0, 0)
        with pytest.raises(tw.InputError, match=r"'rows': .* size 2 on one trip, and 1 on"):
            runner(3, x)


@pytest.mark.parametrize("op", ["Cast<to = 1>", "Neg"])
def test_an_endless_loop_stops_at_its_timeout(op):
    body = f"(go, new) {{ new = {op}(old) }}"
    text = f"""(float[2] x) => (y) {{ y = Loop("", "", x) <body = b {TRIP}, old) => {body}> }}"""
    with pytest.raises(tw.Error, match="timeout"):
        tw.compile(parse(text)).run({"x": floats([1, 2])}, timeout=0.01)


def test_a_stack_that_no_machine_holds_is_an_error():
    text = f"""(int64 most, float[4] x) => (y) {{
        y = Loop(most, "") <body = b {TRIP}) => (go, item) {{ item = Neg(x) }}>
    }}"""
    with pytest.raises(tw.Error, match="not enough memory"):
        tw.compile(parse(text))(2**62, weights(4))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_trips():
    model = tw.compile(
        parse(f"""(int64 most, float[n] x) => (y) {{
            y = Loop(most, "", x) <body = b {TRIP}, float[n] old) => (go, new) {{
                c = Less(i, most)
                new, unused = If(c) <
                    then_branch = t () => (p, q) {{ s = Softmax(old)  p = Add(s, x)  q = Neg(x) }},
                    else_branch = e () => (p, q) {{ p = Identity(old)  q = Identity(x) }}>
            }}>
        }}""")
    )
    x = weights(16384)
    model(2, x)
    resident, faults = resident_megabytes(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    model(2000, x)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 1000
    assert resident_megabytes() - resident < 8


def test_weights_that_a_body_captures_are_packed():
    model = parse(f"""(int64 most, float[n, 2] x) => (y) <float[2, 2] w = {{1, 2, 3, 4}}> {{
        y = Loop(most, "", x) <body = b {TRIP}, old) => (go, new) {{ new = MatMul(old, w) }}>
    }}""")
    program = read(model)
    run_passes(program, Context(find_target("host")))
    (loop,) = controls(program.graph)
    assert len(loop.body.inputs) == 1 and not loop.binds
    assert any(isinstance(x.op, Pack) for x in loop.body.nodes())


def test_scan_takes_any_axes_and_directions():
    model = parse("""(float[2] h, float[2, n] x, float[n, 2] z) => (float[2] y, float[?, ?] s) {
        y, s = Scan(h, x, z) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[2] old, float[2] p, float[2] q) => (float[2] new, float[2] item) {
                scaled = Mul(old, p)  new = Add(scaled, q)  item = Neg(new)
            }>
    }""")
    feeds = [{"h": weights(2), "x": weights(2, n), "z": weights(n, 2)} for n in (1, 2, 7)]
    compiled = assert_compiles_right(model, *feeds)
    last, stacked = compiled([3, 4], weights(2, 0), weights(0, 2))
    assert last.tolist() == [3, 4] and stacked.shape == (2, 0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("(i) => (i) {}", "its body takes 1 inputs, and is given 3"),
        ("(i, go, old) => (go) {}", "its body has only 1 outputs"),
        ("(i, go, old) => (i, old) {}", "not boolean"),
        ("(i, go, old) => (go, i) {}", r"carried value 0 may be f32\[2\] or i64\[\]"),
        (
            "(i, go, old) => (go, new) <int64[1] a = {0}> { new = Unsqueeze(old, a) }",
            "rank must be fixed",
        ),
    ],
)
def test_a_bad_body_is_refused_by_name(body, message):
    text = f"""(int64 k, float[2] x) => (y) {{ [it] y = Loop(k, "", x) <body = b {body}> }}"""
    with pytest.raises(tw.Error, match=rf"node 'it' \(Loop\): .*{message}"):
        read(parse(text))
