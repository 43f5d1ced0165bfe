"""What ONNX Runtime's own options hold changes our answers as it changes its own."""

import pickle
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import tilewright as tw
from tests.frontends.onnx.support import parse, weights
from tests.support import assert_close
from tilewright.runtime import variants

X = {"x": weights(2, 3)}
W, BIAS, OTHER = weights(3, 4), weights(4), weights(4, 3).reshape(3, 4)
VALUE = ort.OrtValue.ortvalue_from_numpy(OTHER)
LINEAR = "(float[n, 3] x) => (float[n, 4] y) { p = MatMul(x, w)  y = Add(p, bias) }"


def linear(text=LINEAR):
    model = parse(text)
    tensors = map(onnx.numpy_helper.from_array, (W, BIAS), ("w", "bias"))
    model.graph.initializer.extend(tensors)
    return model


@pytest.fixture
def path(tmp_path):
    split = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(linear(), tmp_path / "m.onnx", **split)
    return tmp_path / "m.onnx"


def options(method, *arguments):
    result = ort.SessionOptions()
    getattr(result, method)(*arguments)
    return result


DATA = OTHER.tobytes() + BIAS.tobytes()
GIVEN = {
    "shared": lambda: options("add_initializer", "w", VALUE),
    "external": lambda: options("add_external_initializers", ["w"], [VALUE]),
    "file": lambda: options(
        "add_external_initializers_from_files_in_memory", ["w.bin"], [DATA], [len(DATA)]
    ),
}


@pytest.mark.parametrize("kind", GIVEN)
def test_weights_come_from_the_options_and_never_from_the_cache(path, kind):
    for given, w in (ort.SessionOptions(), W), (GIVEN[kind](), OTHER), (None, W):
        for home in ort, tw:
            assert_close(*home.InferenceSession(path, given).run(None, X), X["x"] @ w + BIAS)


def test_other_values_are_another_model(path):
    for w in OTHER, OTHER * 2:
        given = options("add_initializer", "w", value := ort.OrtValue.ortvalue_from_numpy(w))
        session = tw.InferenceSession(path, given)
        del value
        for same in session, pickle.loads(pickle.dumps(session)):
            assert_close(*same.run(None, X), X["x"] @ w + BIAS)


def test_external_weights_need_no_file(path):
    values = [VALUE, ort.OrtValue.ortvalue_from_numpy(BIAS)]
    (path.parent / "w.bin").unlink()
    for given in options("add_external_initializers", ["w", "bias"], values), GIVEN["file"]():
        for source in path, path.read_bytes():
            assert_close(*tw.InferenceSession(source, given).run(None, X), X["x"] @ OTHER + BIAS)


@pytest.mark.parametrize(
    "body",
    [
        "w = Constant<value = float[1] {1}>()  y = Add(x, w)",
        """c = Cast<to = 9>(x)  y = If(c) <then_branch = t () => (float[1] p) <float[1] w = {1}>
            { p = Add(x, w) }, else_branch = e () => (float[1] p) { p = Neg(x) }>""",
    ],
)
def test_any_weight_can_be_shared(body):
    source = parse(f"(float[1] x) => (float[1] y) {{ {body} }}").SerializeToString()
    given = options(
        "add_initializer", "w", five := ort.OrtValue.ortvalue_from_numpy(np.float32([5]))
    )
    for home in ort, tw:
        assert home.InferenceSession(source, given).run(None, {"x": five.numpy()})[0] == 10


def test_a_variant_has_the_given_weights_too():
    model = linear("(float[n, 3] x, float[n, 4] z) => (y) { p = MatMul(x, w)  y = Add(p, z) }")
    session = tw.InferenceSession(model.SerializeToString(), GIVEN["shared"]())
    assert_close(*session.run(None, {**X, "z": BIAS[None]}), X["x"] @ OTHER + BIAS)


def test_weights_that_cannot_be_used_are_refused(path):
    with pytest.raises(tw.Error, match=r"sess_options.*misspelt"):
        tw.InferenceSession(path, options("add_external_initializers", ["misspelt"], [VALUE]))
    tw.compile(path).save(saved := path.with_suffix(".tw"))
    for given in GIVEN.values():
        with pytest.raises(tw.Error, match="already compiled"):
            tw.InferenceSession(saved, given())


def test_probes_leave_no_trace(path, capfd):
    given = GIVEN["shared"]()
    given.enable_profiling, given.profile_file_prefix = True, str(path.parent / "profile")
    given.optimized_model_filepath = str(path.parent / "optimized.onnx")
    tw.InferenceSession(path, given)
    assert {x.name for x in path.parent.iterdir()} == {"m.onnx", "w.bin"}
    assert (given.enable_profiling, given.intra_op_num_threads) == (True, 0)
    given.add_initializer("bias", VALUE)
    assert capfd.readouterr() == ("", "")


def test_a_cached_session_imports_neither_onnx_nor_the_compiler(path):
    tw.InferenceSession(path)
    script = (
        "import sys, onnxruntime, tilewright as tw;"
        "tw.InferenceSession(sys.argv[1], onnxruntime.SessionOptions()); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    assert not {*modules} & {"onnx", "tilewright.pipeline"}


def test_a_size_can_be_fixed_by_its_name(path):
    given = options("add_free_dimension_override_by_name", "n", 2)
    for home in ort, tw:
        session = home.InferenceSession(path, given)
        assert [x.shape for x in (*session.get_inputs(), *session.get_outputs())] == [
            [2, 3],
            [2, 4],
        ]


def test_another_layout_of_the_cache_is_refused(path):
    given = options("add_session_config_entry", "session.gqa_value_layout", "BNHS")
    with pytest.raises(tw.UnsupportedError, match="gqa_value_layout"):
        tw.InferenceSession(path, given, fallback=False)


def test_subnormals_are_flushed_on_every_thread_of_that_session_alone():
    source = parse("(float[n] x, float s) => (y) { y = Mul(x, s) }").SerializeToString()
    feed = {"x": np.full(1 << 22, 2.0**-140, np.float32), "s": np.array(2.0**120, np.float32)}
    given = tw.SessionOptions(intra_op_num_threads=2)
    plain = tw.InferenceSession(source, given)
    given.add_session_config_entry("session.set_denormal_as_zero", "1")
    flushing = tw.InferenceSession(source, given)
    for _ in range(5):
        assert not flushing.run(None, feed)[0].any()
        assert (plain.run(None, feed)[0] == 2.0**-20).all()


def adapted(folder, **parameters):
    file, adapter, result = ort.AdapterFormat(), ort.LoraAdapter(), ort.RunOptions()
    values = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in parameters.items()}
    file.set_parameters(values)
    file.export_adapter(str(folder / "a.onnx_adapter"))
    adapter.Load(str(folder / "a.onnx_adapter"))
    result.add_active_adapter(adapter)
    return result, adapter


def test_a_lora_adapter_serves_the_runs_that_name_it(tmp_path):
    model = linear("""(float[n, 3] x, float[3, r] a, float[r, 4] b) => (float[n, 4] y) {
        p = MatMul(x, w)  low = MatMul(x, a)  q = MatMul(low, b)  y = Add(p, q)
    }""")
    for name, shape in ("a", (3, 0)), ("b", (0, 4)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights(*shape), name))
    ours, theirs = (home.InferenceSession(model.SerializeToString()) for home in (tw, ort))
    for rank in 2, 5:
        a, b = weights(3, rank), weights(rank, 4)
        given, _adapter = adapted(tmp_path, a=a, b=b)
        for session in ours, theirs:
            assert_close(*session.run(None, X, given), X["x"] @ (W + a @ b))
            assert_close(*session.run(None, X, ort.RunOptions()), X["x"] @ W)
    given, _adapter = adapted(tmp_path, c=W)
    for session in ours, tw.InferenceSession(linear().SerializeToString()):
        with pytest.raises(tw.Error, match=r"adapter.*: c"):
            session.run(None, X, given)


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_terminate_stops_a_run_that_has_begun(on_main_thread, monkeypatch):
    source = parse("""(float[1] x, int64 trips) => (y) {
        y = Loop(trips, , x) <body = b (int64 i, bool c, float[1] p) => (bool d, float[1] q) {
            d = Identity(c)  q = Cos(p)
        }>
    }""")
    session, given = tw.InferenceSession(source.SerializeToString()), ort.RunOptions()
    feed, errors, real = (
        {"x": np.float32([0]), "trips": np.array(2**31 - 1)},
        [],
        variants.Variant.run,
    )

    def run_too_late_to_refuse(*arguments):
        given.terminate = True
        return real(*arguments)

    def work():
        with pytest.raises(tw.Error) as caught:
            session.run(None, feed, given)
        errors.append(str(caught.value))

    monkeypatch.setattr(variants.Variant, "run", run_too_late_to_refuse)
    if on_main_thread:
        work()
    else:
        (thread := threading.Thread(target=work, daemon=True)).start()
        thread.join()
    assert errors == ["the run was stopped, as run_options.terminate is set"]
    assert session.run(None, {**feed, "trips": np.array(1)})[0] == 1
