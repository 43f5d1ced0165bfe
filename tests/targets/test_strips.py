"""Instructions for many rows give the bits of the dot products that they stand in for."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.fetch_models import fetch
from tests.checkpoints import llama_logits, llama_weights, write_folder
from tests.kernels.test_attention import attend
from tests.kernels.test_widening import exact, full_range
from tests.native import beside_guard_page, lowered
from tests.support import program_of, random_array, random_inputs
from tests.targets.emulators import cpus_for
from tests.targets.stand_ins import HAS_AMX, Interpreter, avx512_with
from tilewright.frontends import read
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Conv
from tilewright.ir.dtypes import F32, I8, I16, I32, I64, U8
from tilewright.ir.interpreter import interpret
from tilewright.ir.sizes import Symbol
from tilewright.passes.narrow.formats import format_for_floats
from tilewright.reports.accuracy import l2_error
from tilewright.runtime import cpu
from tilewright.runtime.model import Model
from tilewright.shipping.emulation import EmulatedModel
from tilewright.targets import find_target

slow = pytest.mark.slow
M, I8MM = Symbol("m"), "aarch64-neon+dotprod+i8mm"
ROWS = (11, 12, 17, 32, 49, 173)


class Machine:
    """Runs programs for a target with such instructions, and for the same one without."""

    def __init__(self, name, interpreter=None):
        self.name, self.interpreter = name, interpreter
        if name == "i8mm":
            self.target, self.plain = map(find_target, [I8MM, "aarch64-neon+dotprod"])
        else:
            self.target, self.plain = avx512_with(name), avx512_with("avx512vnni")

    def runner(self, program, precision=32, is_plain=False):
        compiled = lowered(program, self.plain if is_plain else self.target, precision=precision)
        executable = compiled.executable
        assert any(name.startswith("strip_kernel") for name in compiled.module) != is_plain
        if self.name == "i8mm":
            emulated, (emulator,) = EmulatedModel(executable), cpus_for("i8mm")
            return lambda feed: list(emulated.run(feed, emulator, threads=2).values())
        model = Model(replace(executable, features=executable.features & cpu.host_features()), 2)
        return lambda feed: list(
            model.run({name: beside_guard_page(x) for name, x in feed.items()}).values()
        )

    def same_as_plain(self, program, precision, feeds):
        many, few = (self.runner(program, precision, x) for x in (False, True))
        for feed in feeds:
            for actual, expected in zip(many(feed), few(feed), strict=True):
                assert actual.tobytes() == expected.tobytes()


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    return Interpreter(tmp_path_factory.mktemp("amx"))


@pytest.fixture
def machine(request):
    if request.param != "amx":
        yield Machine(request.param)
        return
    with request.getfixturevalue("interpreter").running() as interpreter:
        yield Machine("amx", interpreter)
    assert HAS_AMX or interpreter.products.value


def on(*cases, names="machine"):
    return pytest.mark.parametrize(names, cases, indirect=["machine"])


def weighted(b, rng, depth, columns):
    return b.matmul(b.input(F32, [M, depth]), b.constant(random_array(rng, F32, (depth, columns))))


@slow
@on(
    ("amx", [(U8, I8), (I8, U8), (I16, I16)]),
    ("i8mm", [(U8, I8), (I8, I8), (U8, U8)]),
    names="machine, types",
)
def test_integers_are_exact_at_their_extremes_and_at_any_size(machine, types):
    b, rng, outputs, cases = Builder(), np.random.default_rng(0), [], []
    for left, right in types:
        for depth, columns in (132, 16), (1604, 32), (333, 93):
            cases.append((left, weights := full_range(rng, right, (depth, columns))))
            outputs.append(b.matmul(b.input(left, [M, depth]), b.constant(weights), I32))
    run = machine.runner(program_of(b, *outputs))
    for rows in ROWS:
        lefts = [full_range(rng, dtype, (rows, len(weights))) for dtype, weights in cases]
        results = run({f"x{i}": a for i, a in enumerate(lefts)})
        for actual, a, (_, weights) in zip(results, lefts, cases, strict=True):
            np.testing.assert_array_equal(actual, exact(a, weights))


@slow
@on(("amx", 8), ("amx", 16), ("i8mm", 8), ("i8mm", 4), names="machine, precision")
def test_scaled_products_keep_their_bits(machine, precision):
    b, rng = Builder(), np.random.default_rng(1)
    outputs = [weighted(b, rng, *shape) for shape in [(200, 16), (2048, 45)]]
    filters = b.constant(random_array(rng, F32, (3, 3, 144, 32)))
    conv = Conv((2, 2), (1, 1), (1, 1), (1, 1), 1, F32)
    program = program_of(b, *outputs, b.emit(conv, b.input(F32, [1, M, 2, 144]), filters))
    machine.same_as_plain(program, precision, [random_inputs(program, m=m) for m in ROWS])


@slow
@on("amx", "i8mm")
def test_minilm_matches_onnx_runtime(machine):
    onnxruntime = pytest.importorskip("onnxruntime")
    tokens = np.random.default_rng(2).integers(1000, 20000, (1, 19))
    feed = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": tokens * 0,
    }
    (expected,) = onnxruntime.InferenceSession(fetch("minilm")).run(None, feed)
    (actual,) = machine.runner(read(fetch("minilm")), 8)(feed)
    assert l2_error(actual, expected) < 6e-2


@slow
@on("amx", "i8mm")
def test_a_4_bit_decoder_reads_a_prompt(machine, tmp_path):
    """On AMX only its head, which keeps 8 bits, has blocks that are long enough."""
    weights, ids = llama_weights(1000, width=64), np.arange(35, dtype=I64) * 7
    weights = {name: x / 4 if "proj" in name else x for name, x in weights.items()}
    sizes = {"hidden_size": 64, "head_dim": 8}
    program = read(write_folder(tmp_path / "llama", weights, **sizes))
    logits, *_ = machine.runner(program, 4)({"input_ids": ids[None]})
    assert l2_error(logits[0], llama_logits(weights, ids)) < 0.1


@slow
@on("amx")
def test_a_thread_configures_amx_once(machine):
    b = Builder()
    program = program_of(b, weighted(b, np.random.default_rng(3), 384, 256))
    run = machine.runner(program, 8)
    run(random_inputs(program, m=15))
    assert machine.interpreter.products.value == 0
    for _ in range(3):
        run(random_inputs(program, m=64))
    assert machine.interpreter.configurations.value <= 2
    assert HAS_AMX or machine.interpreter.products.value == 3 * 64 * 384 * 256 // (16 * 64 * 16)


@pytest.mark.parametrize("name", ["x86-64-avx512+amx", "x86-64-avx512+paired", I8MM])
def test_every_format_that_is_chosen_has_an_instruction(name):
    target = find_target(name)
    for precision, depth in itertools.product((4, 5, 6, 8, 16), range(16, 1200, 8)):
        format = format_for_floats(target, precision, depth)
        if format.narrows_left:
            x = target.product_for(format)
            assert (x.left, x.right, x.feature == "paired") == (
                format.left,
                format.right,
                format.addable,
            )


def test_amx_takes_four_products_for_four_loads():
    b = Builder()
    program = program_of(b, weighted(b, np.random.default_rng(4), 384, 64))
    assembly = lowered(program, "x86-64-avx512+amx-linux", precision=8).assembly
    found = " ".join(re.findall(r"\t(tileloadd|tdpb)", assembly))
    assert "tileloadd tileloadd tdpb tileloadd tdpb tileloadd tdpb tdpb" in found
    assert set(re.findall(r"tdpb\w+\t.*%tmm(\d)\n", assembly)) == set("0123")


@on("paired")
def test_paired_steps_give_each_row_the_bits_that_it_gets_alone(machine):
    """Each block has one value that fills its range, in A and in B at steps that are paired."""
    b, rng = Builder(), np.random.default_rng(5)
    weights, a = random_array(rng, F32, (592, 96)), random_array(rng, F32, (41, 592))
    weights[100], a[:, 0] = 30, 30
    program = program_of(b, b.matmul(b.input(F32, [M, 592]), b.constant(weights)))
    run = machine.runner(program, 16)
    (together,) = run({"x0": a})
    np.testing.assert_array_equal(together, [run({"x0": row[None]})[0][0] for row in a])
    assert l2_error(together, a.astype(float) @ weights) < 1.5e-3


@slow
@on("paired")
def test_paired_steps_in_convolution_and_attention(machine):
    b, rng = Builder(), np.random.default_rng(6)
    q, k, v = (b.input(F32, [2, M, 64]) for _ in range(3))
    filters = b.constant(random_array(rng, F32, (3, 3, 80, 32)))
    conv = Conv((2, 2), (1, 1), (1, 1), (1, 1), 1, F32)
    program = program_of(b, attend(b, q, k, v), b.emit(conv, b.input(F32, [1, M, 2, 80]), filters))
    never = replace(machine.target, products=tuple(map(_never_taken, machine.target.instructions)))
    feed = random_inputs(program, m=203)
    feed["x0"] *= 9  # Then one key may take nearly all of a query's weight.
    results = machine.runner(program, 16)(feed)
    plain = Model(replace(lowered(program, never, precision=16).executable, features=frozenset()))
    expected = zip(plain.run(feed).values(), interpret(program, feed).values(), strict=True)
    for actual, (same, true) in zip(results, expected, strict=True):
        assert actual.tobytes() == same.tobytes()
        assert l2_error(actual, true) < 1.5e-3


def _never_taken(x):
    """The same formats, but always by plain steps."""
    if x.feature != "paired":
        return x
    return type("Never", (type(x),), {"fewest_rows": 1 << 30})(**vars(x))
