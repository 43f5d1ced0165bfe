"""Branches, loops and packing, against NumPy, and in both syntaxes that MLIR prints."""

import itertools

import numpy as np
import pytest

from tests.frontends.mlir.support import (
    assert_all_close,
    compiled,
    function,
    interpreted,
    mlir_opt,
    named_inputs,
    needs_mlir,
    op_names,
    read_text,
)
from tilewright import Error, InputError

V, D, M = "tensor<5xf32>", "tensor<?xf32>", "tensor<3x5xf32>"
X = np.float32([3, -1, 4, -1.5, 5])
ROWS = np.arange(15, dtype=np.float32).reshape(3, 5)
INDICES = "\n".join(f"%c{i} = arith.constant {i} : index" for i in range(3))
EACH = 'indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]'

CASES = {
    "if": (
        function(
            ["i1", V],
            [V, "f32"],
            f"""{INDICES}
            %r:2 = scf.if %a -> ({V}, f32) {{
              %twice = arith.addf %b, %b : {V}
              %first = tensor.extract %b[%c0] : {V}
              scf.yield %twice, %first : {V}, f32
            }} else {{
              %second = tensor.extract %b[%c1] : {V}
              scf.yield %b, %second : {V}, f32
            }}
            %0 = arith.negf %r#0 : {V}
            %1 = arith.negf %r#1 : f32""",
        ),
        [([True, X], [-2 * X, -X[0]]), ([False, X], [-X, -X[1]])],
    ),
    "for": (
        function(
            [D, "index"],
            [D, "f32"],
            f"""{INDICES}
            %n = tensor.dim %a, %c0 : {D}
            %zero = arith.constant 0.0 : f32
            %0, %1 = scf.for %i = %b to %n step %c2 iter_args(%t = %a, %s = %zero) -> ({D}, f32) {{
              %x = tensor.extract %a[%i] : {D}
              %sum = arith.addf %s, %x : f32
              %u = tensor.insert %sum into %t[%i] : {D}
              scf.yield %u, %sum : {D}, f32
            }}""",
        ),
        [
            ([X, 0], [np.float32([3, -1, 7, -1.5, 12]), np.float32(12)]),
            ([X, 1], [np.float32([3, -1, 4, -2.5, 5]), np.float32(-2.5)]),
            ([X, 9], [X, np.float32(0)]),
        ],
    ),
    "nested_for_over_i32": (
        function(
            ["i32"],
            ["i32"],
            """%zero = arith.constant 0 : i32
            %one = arith.constant 1 : i32
            %0 = scf.for %i = %zero to %a step %one iter_args(%s = %zero) -> (i32) : i32 {
              %t = scf.for %j = %zero to %i step %one iter_args(%u = %s) -> (i32) : i32 {
                %p = arith.muli %i, %j : i32
                %v = arith.addi %u, %p : i32
                scf.yield %v : i32
              }
              scf.yield %t : i32
            }""",
        ),
        [([np.int32(5)], [np.int32(sum(i * j for i in range(5) for j in range(i)))])],
    ),
    "while": (
        function(
            [D, "f32"],
            [D, "index"],
            f"""{INDICES}
            %0, %1 = scf.while (%t = %a, %n = %c0) : ({D}, index) -> ({D}, index) {{
              %x = tensor.extract %t[%c0] : {D}
              %small = arith.cmpf olt, %x, %b : f32
              %m = arith.addi %n, %c1 : index
              scf.condition(%small) %t, %m : {D}, index
            }} do {{
            ^bb0(%t: {D}, %n: index):
              %u = arith.addf %t, %t : {D}
              scf.yield %u, %n : {D}, index
            }}""",
        ),
        [([X, np.float32(20)], [8 * X, np.int64(4)]), ([X, np.float32(0)], [X, np.int64(1)])],
    ),
    "if_that_guards_a_read": (
        function(
            [V, "tensor<7xf32>"],
            ["tensor<7xf32>"],
            f"""%five = arith.constant 5 : index
            %0 = linalg.generic {{{EACH}}} outs(%b : tensor<7xf32>) {{
            ^bb0(%old: f32):
              %i = linalg.index 0 : index
              %within = arith.cmpi slt, %i, %five : index
              %y = scf.if %within -> f32 {{
                cf.assert %within, "never"
                %x = tensor.extract %a[%i] : {V}
                scf.yield %x : f32
              }} else {{
                scf.yield %old : f32
              }}
              linalg.yield %y : f32
            }} -> tensor<7xf32>""",
        ),
        [([X, np.ones(7, np.float32)], [np.float32([*X, 1, 1])])],
    ),
    "pack_and_unpack": (
        function(
            [M, "f32"],
            ["tensor<2x2x4x2xf32>", M],
            f"""%e = tensor.empty() : tensor<2x2x4x2xf32>
            %0 = linalg.pack %a padding_value(%b : f32) outer_dims_perm = [1, 0]
              inner_dims_pos = [1, 0] inner_tiles = [4, 2] into %e : {M} -> tensor<2x2x4x2xf32>
            %1 = linalg.unpack %0 outer_dims_perm = [1, 0] inner_dims_pos = [1, 0]
              inner_tiles = [4, 2] into %a : tensor<2x2x4x2xf32> -> {M}""",
        ),
        [
            (
                [ROWS, np.float32(-1)],
                [
                    np.pad(ROWS, [(0, 1), (0, 3)], constant_values=-1)
                    .reshape(2, 2, 2, 4)
                    .transpose(2, 0, 3, 1),
                    ROWS,
                ],
            )
        ],
    ),
    "pack_with_a_tile_from_the_call": (
        function(
            [D, "index", "tensor<?x?xf32>"],
            ["tensor<?x?xf32>"],
            f"""%0 = linalg.pack %a inner_dims_pos = [0] inner_tiles = [%b] into %c
              : {D} -> tensor<?x?xf32>""",
        ),
        [([ROWS.ravel(), 5, ROWS * 0], [ROWS])],
    ),
}


def check(text, calls, run):
    for arguments, expected in calls:
        actual = run(read_text(text), named_inputs(arguments))
        assert_all_close(actual, [np.asarray(x) for x in expected])


@pytest.mark.parametrize("run", [interpreted, compiled])
@pytest.mark.parametrize("name", CASES)
def test_meaning(name, run):
    check(*CASES[name], run)


@pytest.mark.slow
@needs_mlir
@pytest.mark.parametrize("flags", [[], ["--mlir-print-op-generic"]])
@pytest.mark.parametrize("name", CASES)
def test_as_mlir_prints_it(name, flags):
    text, calls = CASES[name]
    check(mlir_opt(text, *flags), calls, interpreted)


def test_form():
    forms = {name: set(op_names(read_text(text))) for name, (text, _) in CASES.items()}
    assert "if" in forms["if"]
    assert "loop" in forms["for"] & forms["while"]
    assert "if" not in forms["if_that_guards_a_read"]
    assert not forms["pack_and_unpack"] & {"gather", "scatter", "loop"}


def test_the_older_name_of_pack():
    text, calls = CASES["pack_and_unpack"]
    check(text.replace("linalg.", "tensor."), calls, interpreted)


def test_tiles_that_do_not_divide_need_padding():
    with pytest.raises(InputError, match="a size is 14, where 15 is needed"):
        compiled(
            read_text(CASES["pack_with_a_tile_from_the_call"][0]),
            named_inputs([ROWS.ravel()[1:], 5, ROWS]),
        )


def test_a_step_of_zero_is_refused():
    with pytest.raises(Error, match=r"scf\.for: a loop has the step 0"):
        read_text(CASES["for"][0].replace("step %c2", "step %c0"))


def running(predicate, compared, picked, extremum=None):
    maps = "affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>"
    start = "0xFF800000" if (predicate[1] == "g") == (compared == picked) else "0x7F800000"
    positions = picked.replace("%x", "%j").replace("%best", "%at")
    return function(
        [M],
        ["tensor<3xf32>", "tensor<3xindex>"],
        f"""%start = arith.constant dense<{start}> : tensor<3xf32>
        %none = arith.constant dense<0> : tensor<3xindex>
        %0, %1 = linalg.generic {{
          indexing_maps = [{maps}], iterator_types = ["parallel", "reduction"]
        }} ins(%a : {M}) outs(%start, %none : tensor<3xf32>, tensor<3xindex>) {{
        ^bb0(%x: f32, %best: f32, %at: index):
          %j = linalg.index 1 : index
          %c = arith.cmpf {predicate}, {compared} : f32
          %y = {extremum or f"arith.select %c, {picked}"} : f32
          %k = arith.select %c, {positions} : index
          linalg.yield %y, %k : f32, index
        }} -> (tensor<3xf32>, tensor<3xindex>)""",
    )


nan = np.nan
TERMS = np.float32(
    [
        [[1, 7, -2, 7, -2], [4, 4, 4, 4, 4], [2, 9, 0, 1, nan]],
        [[9, -9, nan, 1, 2], [nan, 3, 3, 1, 1], [nan, 5, nan, -np.inf, np.inf]],
        [[9, nan, 0, nan, -np.inf], [nan, nan, nan, nan, nan], [1, 2, nan, 2, 1]],
    ]
)


@pytest.mark.parametrize("predicate", [x + y for x in "ou" for y in ("gt", "ge", "lt", "le")])
def test_a_running_extremum_in_every_order(predicate):
    """The oracle is the loop itself, in which the next term replaces a NaN that was taken."""
    relation = {"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal}
    orders = ["%x, %best", "%best, %x"]
    for compared, picked, other in itertools.product(orders, orders, [None, "imumf", "numf"]):
        side = "max" if (predicate[1] == "g") == (compared == picked) else "min"
        text = running(predicate, compared, picked, other and f"arith.{side}{other} %x, %best")
        merge = other and getattr(np, f"{side}imum" if other == "imumf" else f"f{side}")
        expected = []
        for row in TERMS.reshape(-1, 5):
            best, at = -np.inf if "0xFF8" in text else np.inf, 0
            for j, x in enumerate(row):
                pair = (x, best) if compared.startswith("%x") else (best, x)
                is_ordered = not np.isnan(pair).any()
                holds = relation[predicate[1:]](*pair) if is_ordered else predicate[0] == "u"
                takes = holds == picked.startswith("%x")
                best, at = merge(x, best) if other else x if takes else best, j if takes else at
            expected.append((best, at))
        values, places = np.reshape(expected, (-1, 3, 2)).transpose(2, 0, 1)
        calls = zip(TERMS, np.float32(values), np.int64(places), strict=True)
        check(text, [([rows], results) for rows, *results in calls], interpreted)
