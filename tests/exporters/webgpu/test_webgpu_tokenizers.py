"""The JavaScript tokenizer, in Chromium, against transformers on real vocabularies."""

import json
import random
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
import transformers
from support.webgpu import Bench
from tokenizers import AddedToken, Tokenizer, models, normalizers
from torch import nn

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.encoders.language_model import LanguageModelEncoder
from latentsmith.encoders.t5 import T5Encoder
from latentsmith.exporters.webgpu.tokenizers import PROBES, describe_tokenizer
from latentsmith.families.flux2 import DEV_PROMPT, KLEIN_PROMPT

pytestmark = pytest.mark.browser
WORDS = """
    a photo of the cat's IT'S we'LL 12345 3.14 ½ ① ² ٣ café cafe\u0301 İstanbul ΟΔΟΣ Straße ǅ ﬁn ＡＢ ｶﾞ ™ Привет
    東京 夜景、 한국어 \u1112\u1161\u11ab مرحبا नमस्ते ไทย 🦊 👩‍👩‍👧 👍🏽 ❤️ 🇯🇵 𠮷 ! !! ... — “q” (a:1.2) $& \\ ▁
    <|endoftext|> <|ENDOFTEXT|> <|im_end|> </s> <extra_id_3> <think> [IMG] <cat> {prompt} __proto__
"""
PIECES = [*WORDS.split(), "  ", "\r\n", *" \n\t\u00a0\u3000\u200b\ufeff\u0085\u2028\x00\x1f\u00ad"]


@cache
def alphabet():
    """Characters by their category. Libraries know different versions of Unicode, so these are of an old one."""
    kinds = defaultdict(list)
    for character in map(chr, range(0x20000)):
        if (kind := unicodedata.ucd_3_2_0.category(character)) not in ("Cn", "Cs"):
            kinds[kind].append(character)
    return [*kinds.values(), [chr(code) for code in range(0x1F300, 0x1F650)], PIECES]


def prompts():
    rng = random.Random(0)
    mixed = [rng.choice(["", " "]).join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(400)]
    kinds = (rng.choices(alphabet(), k=rng.randint(1, 4)) for _ in range(1200))
    noise = ["".join(rng.choice(rng.choice(some)) for _ in range(rng.randint(1, 10))) for some in kinds]
    return [*PROBES, *PIECES, *mixed, *noise, " ".join(mixed), "x" * 3000]


def byte_pairs(folder):
    model = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    return model["vocab"], [tuple(each.split(" ") if isinstance(each, str) else each) for each in model["merges"]]


def clip(published):
    """CLIP's own rules, with the starter's vocabulary, SDXL's pad token and a textual inversion's word."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        Path(latentsmith.__file__).parent / "starter/tokenizer", pad_token="!"
    )
    tokenizer.add_tokens([AddedToken("<CAT>", normalized=True, lstrip=True, rstrip=True)])
    return T5Encoder(nn.Identity(), tokenizer, 77)


def large_clip(published):
    """CLIP's own rules, with GPT-2's 50,000 merges. Each merge also has a form for the end of a word."""
    vocab, merges = byte_pairs(published("openai-community/gpt2", "tokenizer.json"))
    tokens = [*vocab, *(f"{token}</w>" for token in vocab), "<|startoftext|>"]
    merges = [pair for left, right in merges for pair in ((left, right), (left, f"{right}</w>"))]
    tokenizer = transformers.CLIPTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=merges)
    return T5Encoder(nn.Identity(), tokenizer, 77)


def t5(published):
    folder = published("google-t5/t5-small", "config.json", "tokenizer.json", "tokenizer_config.json")
    return T5Encoder(nn.Identity(), transformers.AutoTokenizer.from_pretrained(folder), 256)


def qwen(published):
    """Qwen's own rules and klein's template, with SmolLM2's vocabulary."""
    vocab, merges = byte_pairs(published("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocab, merges=merges)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
    return LanguageModelEncoder(nn.Identity(), tokenizer, KLEIN_PROMPT)


def left_padded(published):
    folder = published("openai-community/gpt2", "config.json", "tokenizer.json", "tokenizer_config.json")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
    return LanguageModelEncoder(nn.Identity(), tokenizer, DEV_PROMPT)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with Bench.open(tmp_path_factory.mktemp("bench")) as bench:
        yield bench.page


@pytest.mark.parametrize("build", [clip, large_clip, t5, qwen, left_padded])
def test_ids_and_masks_are_pythons(page, published, build):
    encoder, texts = build(published), prompts()
    script = """async (given) => {
      const [file, texts] = JSON.parse(given);
      const tokenizer = new (await import("./runtime/tokenizer.js")).Tokenizer(file);
      const encoded = texts.map((text) => ({ ...tokenizer.encode(text), ...tokenizer.count(text) }));
      return JSON.stringify(encoded.map(({ ids, mask, ...count }) => ({ ids: [...ids], mask: [...mask], ...count })));
    }"""
    found = json.loads(page.evaluate(script, json.dumps([describe_tokenizer(encoder), texts])))
    for name, rows in encoder.tokenize(texts).items():
        assert [text for text, ours, row in zip(texts, found, rows.tolist(), strict=True) if ours[name] != row] == []
    assert any(each["tokens"] > each["limit"] for each in found)
    assert all(each["mask"].count(0) == max(each["limit"] - each["tokens"], 0) for each in found)


@pytest.mark.parametrize(
    ("model", "normalizer", "named"),
    [
        (models.WordLevel({"a": 0}, "a"), None, "a WordLevel model"),
        (models.BPE({"a": 0}, [], byte_fallback=True), None, "byte_fallback"),
        (models.BPE({"a": 0}, []), normalizers.StripAccents(), "a StripAccents step"),
    ],
)
def test_what_cannot_be_matched_is_refused(model, normalizer, named):
    core = Tokenizer(model)
    core.normalizer = normalizer
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>")
    with pytest.raises(LatentsmithError, match=named):
        describe_tokenizer(T5Encoder(nn.Identity(), tokenizer, 8))
