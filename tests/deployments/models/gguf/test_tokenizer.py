"""A GGUF model's tokenizer, against those that transformers has for the same vocabulary."""

import io
import random

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers import AutoTokenizer, GemmaTokenizer, LlamaTokenizer, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter, generate_merges

from lorafleet_deployments.models.describe import describe_base
from tests.models import make_tokenizer

PIECES = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "a",
    "e",
    "ab",
    "Io",
    "'LL",
    "'s",
    "1",
    "2048",
    "!/",
    "e\u0301",
    "你",
]


def texts(*special):
    rng = random.Random(0)
    return ["".join(rng.choices([*PIECES, *special], k=rng.randrange(12))) for _ in range(300)]


def served(folder):
    return Tokenizer.from_str(describe_base("tiny", folder, None, "")[1].decode())


def test_a_byte_level_vocabulary_gives_the_same_ids_and_text(locate):
    ours, theirs = served(locate()), make_tokenizer()
    for text in texts("<|end|>"):
        assert (ids := ours.encode(text).ids) == theirs.encode(text)
        assert ours.decode(ids) == text.replace("<|end|>", "")


def pieces(tokenizer, text):
    text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
    return [span for _, span in tokenizer.pre_tokenizer.pre_tokenize_str(text)]


def test_text_is_split_as_the_file_names(locate):
    qwen, llama = (
        Qwen2Tokenizer().backend_tokenizer,
        Tokenizer(make_tokenizer().backend_tokenizer.model),
    )
    llama.pre_tokenizer = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
    for name, theirs in {"qwen2": qwen, "llama-bpe": llama}.items():
        ours = served(locate({"tokenizer.ggml.pre": name}))
        assert [pieces(ours, text) for text in texts()] == [pieces(theirs, t) for t in texts()]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt-2", ["helloWorld", "'s", " 20481", "!/", "\n"]),
        ("smollm", ["helloWorld", "'s", " ", "2", "0", "4", "8", "1", "!/", "\n"]),
        ("tekken", ["hello", "World", "'s", " ", "2", "0", "4", "8", "1", "!/\n"]),
        ("gpt-4o", ["hello", "World's", " ", "204", "81", "!/\n"]),
    ],
)
def test_other_splittings(locate, name, expected):
    text, ours = "".join(expected), served(locate({"tokenizer.ggml.pre": name}))
    assert [text[start:end] for start, end in pieces(ours, text)] == expected


@pytest.mark.parametrize(
    ("name", "flag", "adds"),
    [
        ("llama-bpe", None, True),
        ("llama-bpe", False, False),
        ("qwen2", None, False),
        ("qwen2", True, True),
    ],
)
def test_the_first_token_is_added_as_the_file_or_its_kind_says(locate, name, flag, adds):
    settings = {"pre": name, "bos_token_id": 1, "add_bos_token": flag}
    folder = locate({f"tokenizer.ggml.{key}": value for key, value in settings.items()})
    assert (served(folder).encode("a").ids[0] == 1) == adds


@pytest.mark.parametrize("adds_space", [True, False])
def test_a_sentencepiece_vocabulary_gives_the_same_ids_and_text(locate, adds_space):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts()),
        model_writer=(proto := io.BytesIO()),
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=adds_space,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    tokens, scores = original.id_to_piece(list(range(320))), original.get_score(list(range(320)))
    settings = {"model": "llama", "tokens": tokens, "scores": scores, "merges": None}
    settings |= {"token_type": [2, 3, 3, *[6] * 256, *[1] * 61], "add_space_prefix": adds_space}
    settings |= {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    ours = served(locate({f"tokenizer.ggml.{key}": value for key, value in settings.items()}))

    for text in (f"a{each}" for each in texts()):
        assert (ids := ours.encode(text).ids) == [1, *original.encode(text)]
        assert ours.decode(ids) == text
    # Beside special tokens and at a leading space, transformers departs from SentencePiece.
    vocab = {token: number for number, token in enumerate(tokens)}
    merges = generate_merges(vocab, dict(zip(tokens, scores, strict=True)))
    special = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    theirs = (LlamaTokenizer if adds_space else GemmaTokenizer)(vocab, merges, **special)
    for text in texts("<s>", "</s>"):
        assert ours.encode(text).ids == theirs.encode(text)


def test_a_template_for_tools_is_kept(locate):
    folder = locate({"tokenizer.chat_template.tool_use": "tools: {{ tools | length }}"})
    chat, tokenizer = [{"role": "user", "content": "hi"}], AutoTokenizer.from_pretrained(folder)
    assert tokenizer.apply_chat_template(chat, tools=[{}], tokenize=False) == "tools: 1"
    assert "hi<|end|>" in tokenizer.apply_chat_template(chat, tokenize=False)
