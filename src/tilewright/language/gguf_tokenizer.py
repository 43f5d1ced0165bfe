"""Builds the tokenizer of a GGUF file, which lists its tokens and only names how text is split."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from tilewright.frontends.checkpoints.settings import Settings
from tilewright.records import record

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


@record
class _Splitting:
    """How text is cut into words, within which tokens are merged."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False
    """Whether a word that is a token needs no merges to reach it."""
    adds_start: bool = False


_SUFFIX = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"(?i:{_SUFFIX})|{_LEAD}\p{{L}}+"
_GPT2 = rf"{_SUFFIX}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"


def _pattern(word: str, digits: int, after_signs: str = "") -> tuple[str]:
    signs = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*"
    return (rf"{word}|\p{{N}}{{1,{digits}}}|{signs}|\s*[\r\n]+|\s+(?!\S)|\s+",)


def _cased_word(suffix: str = "") -> str:
    return f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"


_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "dbrx": _Splitting(_pattern(_WORD, 3)),
    "gpt-4o": _Splitting(_pattern(_cased_word(f"(?i:{_SUFFIX})?"), 3, "/")),
    "tekken": _Splitting(_pattern(_cased_word(), 1, "/"), True, True),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting(_pattern(_WORD, 1))),
    **dict.fromkeys(["llama-bpe", "llama3"], _Splitting(_pattern(_WORD, 3), True, True)),
}


def tokenizer_of(keys: Mapping[str, Any]) -> Tokenizer:
    settings = Settings(keys, "tokenizer.ggml.")
    build = settings.choice("model", {"gpt2": _of_bytes, "llama": _of_sentencepiece})
    tokens = settings.get("tokens", list)
    kinds = settings.get("token_type", list, [_NORMAL] * len(tokens))
    tokenizer, adds_start = build(settings, {token: i for i, token in enumerate(tokens)})
    # Phi-3's markers swallow the white space after them, which its files do not say.
    strips = keys["general.architecture"] == "phi3" and build is _of_sentencepiece
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != _USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    if settings.get("add_bos_token", bool, adds_start):
        start = [("start", settings.get("bos_token_id", int))]
        tokenizer.post_processor = TemplateProcessing("start $A", special_tokens=start)
    return tokenizer


def _of_bytes(settings: Settings, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Byte-level BPE, and whether a text begins with a token of its own by default."""
    splitting = settings.choice("pre", _SPLITTINGS)
    merges = [tuple(merge.split(" ")) for merge in settings.get("merges", list)]
    tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=splitting.takes_whole_words))
    splits = [pre_tokenizers.Split(Regex(x), "isolated") for x in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.adds_start


def _of_sentencepiece(settings: Settings, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """It merges whichever two neighbours make the token with the highest score."""
    scores = settings.get("scores", list)
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    tokenizer = Tokenizer(BPE(ids, merges, byte_fallback=True))
    before: list[Any] = [normalizers.Replace(" ", _SPACE)]
    after: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_space_prefix", bool, True):
        before.append(normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return tokenizer, True
