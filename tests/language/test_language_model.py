"""`LanguageModel` and `tilewright chat`, on a tiny random model whose tokens are bytes."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from typer.testing import CliRunner

import tilewright as tw
from tests.checkpoints import llama_logits, llama_weights, write_folder, write_gguf
from tilewright.cli import app
from tilewright.language import replies
from tilewright.language.sampling import Sampler

TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>"]
START, END = 256, 257
TEMPLATE = """{{ bos_token }}{% for x in messages %}
{{ x.role[0] }}:{{ x.content }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}a:{% endif %}"""
WEIGHTS = llama_weights(len(TOKENS))
WEIGHTS["lm_head.weight"] = llama_weights(len(TOKENS), 1)["model.embed_tokens.weight"]
WEIGHTS["lm_head.weight"][ord("~") - ord("!") + 1 :] = 0  # So the likeliest is always ASCII.

TOKENIZER = Tokenizer(models.BPE({x: i for i, x in enumerate(TOKENS)}, []))
TOKENIZER.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZER.decoder = decoders.ByteLevel()
TOKENIZER.add_special_tokens(TOKENS[START:])


def likeliest(prompt, count):
    ids = TOKENIZER.encode(prompt).ids
    for _ in range(count):
        ids.append(int(llama_logits(WEIGHTS, ids)[-1].argmax()))
    return TOKENIZER.decode(ids[-count:])


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("model"), WEIGHTS)
    TOKENIZER.save(str(folder / "tokenizer.json"))
    config = {"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    keys = {"model": "gpt2", "pre": "smollm", "tokens": TOKENS, "merges": ["Ā Ā"]}
    keys |= {"token_type": [1] * 256 + [3, 3], "bos_token_id": START, "eos_token_id": END}
    keys |= {"tokens": [*TOKENS, "ĀĀ"], "token_type": [*keys["token_type"], 1]}
    keys = {f"tokenizer.ggml.{name}": x for name, x in keys.items()}
    write_gguf(folder / "m.gguf", WEIGHTS, keys | {"tokenizer.chat_template": TEMPLATE})
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return tw.LanguageModel(folder, precision=None)


@pytest.fixture
def script(monkeypatch):
    """Has the model say these tokens, whatever its logits. An exception is raised in its turn."""

    def say(*tokens):
        def choose(self, logits):
            if not isinstance(token := next(remaining), int):
                raise token
            return token

        remaining = iter(tokens)
        monkeypatch.setattr(Sampler, "choose", choose)

    return say


@pytest.mark.parametrize("file", ["", "m.gguf"])
def test_text_is_that_of_the_reference(folder, file, script):
    model = tw.LanguageModel(folder / file, precision=None)
    assert "".join(model.generate("Hi", max_tokens=9, temperature=0)) == likeliest("Hi", 9)
    reply = model.chat([user("Hi")], max_tokens=9, temperature=0)
    assert "".join(reply) == likeliest("<s>u:Hi</s>a:", 9)
    script(*TOKENIZER.encode("añ€😀<s>b</s>c").ids)
    assert list(model.generate("Hi")) == ["a", "ñ", "€", "😀", "b"]


def test_a_call_reads_only_what_differs_from_the_last(model, monkeypatch):
    def tokens_read(prompt):
        read.clear()
        assert "".join(model.generate(prompt, max_tokens=3, temperature=0)) == likeliest(prompt, 3)
        return read

    def counting(stream, feed):
        read.append(len(feed["input_ids"][0]))
        return run(stream, feed)

    read, run = [], tw.Stream.run
    monkeypatch.setattr(tw.Stream, "run", counting)
    monkeypatch.setattr(replies, "TOKENS_AT_ONCE", 4)
    assert tokens_read("0123456789") == [4, 4, 1, 1, 1, 1]
    assert tokens_read("0123456789" + likeliest("0123456789", 3) + "ab") == [2, 1, 1, 1]
    assert (model.usage.prompt_tokens, model.usage.reused_tokens) == (15, 12)
    assert tokens_read("01234xyz") == [2, 1, 1, 1]
    assert tokens_read("012") == [1, 1, 1]


def test_replies_may_take_turns(model):
    pieces = (model.generate(x, max_tokens=5, temperature=0) for x in ("one", "other"))
    texts = map("".join, zip(*zip(*pieces, strict=True), strict=True))
    assert list(texts) == [likeliest("one", 5), likeliest("other", 5)]


def test_threads_share_steps_and_a_failure_is_only_its_own(folder, monkeypatch):
    """The first step lasts until all have come, and a prompt with `!!` cannot be read."""

    def begin(feeds):
        while not sizes and len(model._replies._waiting) < len(prompts):
            time.sleep(0.001)
        sizes.append(len(feeds))
        if any("!!" in TOKENIZER.decode(feed["input_ids"][0]) for feed in feeds):
            raise tw.InputError("no shouting")

    def run_streams(self, streams, feeds):
        begin(feeds)
        return together(self, streams, feeds)

    def run(stream, feed):
        begin([feed])
        return alone(stream, feed)

    def answer(prompt):
        return "".join(model.generate(prompt, max_tokens=6, temperature=0))

    model, sizes = tw.LanguageModel(folder, precision=None), []
    prompts = ["one", "one and two", "other", "xy", "a long one, that is", "no!!?"]
    together, alone = tw.Model.run_streams, tw.Stream.run
    monkeypatch.setattr(tw.Model, "run_streams", run_streams)
    monkeypatch.setattr(tw.Stream, "run", run)
    with ThreadPoolExecutor(len(prompts)) as threads:
        *answers, failed = (threads.submit(answer, prompt) for prompt in prompts)
    assert [x.result() for x in answers] == [likeliest(x, 6) for x in prompts[:-1]]
    assert str(failed.exception()) == "no shouting" and max(sizes) >= len(prompts) - 1


def test_a_reply_that_is_left_open_lends_its_prefix(folder):
    model = tw.LanguageModel(folder, precision=None)
    first = model.generate("0123456789", max_tokens=4, temperature=0)
    start = next(first)
    assert "".join(model.generate("012345ab", max_tokens=4, temperature=0)) == likeliest(
        "012345ab", 4
    )
    assert model.usage.reused_tokens == 6
    assert start + "".join(first) == likeliest("0123456789", 4)
    for prompt in "xyz", "uvw", "rst":
        list(model.generate(prompt, max_tokens=1))
    assert len(model._replies._caches) == 2


@pytest.mark.parametrize("has_run", [False, True])
def test_an_interrupted_step_spoils_no_later_call(model, monkeypatch, has_run):
    def interrupted(stream, feed):
        if has_run:
            run(stream, feed)
        raise KeyboardInterrupt

    run = tw.Stream.run
    list(model.generate("abcdefgh", max_tokens=1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tw.Stream, "run", interrupted)
        list(model.generate("abcXYZ"))
    for prompt in ("abcXYZ12", "abcdefgh"):
        assert "".join(model.generate(prompt, max_tokens=4, temperature=0)) == likeliest(prompt, 4)


def test_a_seed_repeats_a_reply_and_a_stop_string_ends_it(model):
    first, again, other = ("".join(model.generate("Hi", max_tokens=12, seed=x)) for x in (1, 1, 2))
    assert first == again != other
    whole = likeliest("Hi", 9)
    reply = model.generate("Hi", max_tokens=9, temperature=0, stop=whole[4:6])
    assert "".join(reply) == whole.partition(whole[4:6])[0]


def test_a_full_context(model):
    with pytest.raises(tw.InputError, match="context is full: the model holds 96 tokens"):
        model.generate("x" * 96)
    pieces = []
    with pytest.raises(tw.InputError, match="context is full"):
        pieces.extend(model.generate("x" * 93, temperature=0))
    assert "".join(pieces) == likeliest("x" * 93, 3)


@pytest.mark.parametrize(
    "option",
    [
        *({name: -1} for name in ("max_tokens", "temperature", "top_p", "top_k", "seed")),
        *({"temperature": np.nan}, {"top_p": 0}, {"top_k": 1.5}, {"stop": [""]}, {"stop": 3}),
    ],
    ids=str,
)
def test_a_bad_option_is_named_at_the_call(model, option):
    with pytest.raises(tw.InputError, match=f"{next(iter(option))} must be"):
        model.generate("Hi", **option)


def test_bad_prompts(model):
    for prompt in ("", None, "\udc80"):
        with pytest.raises(tw.InputError, match="prompt"):
            model.generate(prompt)
    for messages in ("Hi", [], [{"role": "user"}]):
        with pytest.raises(tw.InputError, match="messages must be a list"):
            model.chat(messages)


@pytest.mark.parametrize(
    ("file", "text", "problem"),
    [
        ("chat_template.jinja", "{{ messages.__class__.__mro__ }}", "template fails.*unsafe"),
        ("chat_template.jinja", "{{ messages.clear() }}", "template fails.*unsafe"),
        ("chat_template.jinja", "{{ raise_exception('No users') }}", "template fails.*No users"),
        ("chat_template.jinja", "{% if %}", "template fails"),
        ("tokenizer_config.json", "{}", "no chat template"),
        ("tokenizer.json", "{}", "the tokenizer of .*malformed"),
    ],
)
def test_bad_templates_and_tokenizers(folder, tmp_path, file, text, problem):
    (shutil.copytree(folder, tmp_path / "copy") / file).write_text(text)
    with pytest.raises(tw.Error, match=problem):
        tw.LanguageModel(tmp_path / "copy", precision=None).chat([user("Hi")])


def test_hub_names(folder, monkeypatch):
    def download(repository, allow_patterns):
        asked.append(allow_patterns)
        if repository != "some/model":
            raise OSError("404")
        return str(folder)

    asked = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for source in ("some/model", "some/model:m.gguf"):
        assert tw.LanguageModel(source, precision=None).context == 96
    for source, problem in {
        "some/model:a-00001-of-00002.gguf": "has no file a-00001",
        "other/model": "other/model is no file or folder, and it cannot be downloaded: 404",
        "folder/typo.gguf": "there is no file or folder",
        folder / "config.json": "neither a .gguf file nor",
    }.items():
        with pytest.raises(tw.Error, match=problem):
            tw.LanguageModel(source)
    assert asked[1:3] == [["m.gguf"], ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"]]


def test_the_extra_is_named_if_it_is_missing(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(tw.Error, match=r"needs jinja2: install tilewright\[chat\]"):
        tw.LanguageModel(folder)


def test_the_command_keeps_the_conversation(folder):
    flags = ["--precision", "32", "--temperature", "0", "--max-tokens", "4", "--system", "Be"]
    result = CliRunner().invoke(app, ["chat", str(folder), *flags, "--stats"], "Hi\n\nMore\n")
    first = likeliest(start := "<s>s:Be</s>u:Hi</s>a:", 4)
    assert result.stdout.splitlines() == [first, likeliest(f"{start}{first}</s>u:More</s>a:", 4)]
    assert "reused 16, wrote 4 at" in result.stderr


def test_ctrl_c_ends_a_reply_and_control_codes_stay_text(folder, script):
    script(*TOKENIZER.encode("a\x1b\tb").ids, KeyboardInterrupt, *TOKENIZER.encode("c</s>").ids)
    result = CliRunner().invoke(app, ["chat", str(folder), "--precision", "32"], "Hi\nMore\n")
    assert (result.exit_code, result.stdout) == (0, "a\\x1b\tb\nc\n")


@pytest.mark.slow
def test_smollm2_answers_without_pytorch():
    without = "import sys; sys.modules.update(torch=None, transformers=None, onnx=None)"
    program = f"{without}; from tilewright.cli import main; main()"
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    command = [sys.executable, "-c", program, "chat", source, "--temperature", "0"]
    turns = "What is the capital of France?\nAnd of Italy?\n"
    printed = subprocess.run(command, input=turns, stdout=subprocess.PIPE, text=True, check=True)
    first, second = printed.stdout.splitlines()
    assert "Paris" in first and "Rome" in second
