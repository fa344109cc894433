"""A file's tokenizer against makers' own patterns and SentencePiece's algorithm, and written back."""

import itertools
import pickle
import random
from pathlib import Path

import pytest
from gguf import TokenType
from safetensors import safe_open
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GenerationConfig, LlamaConfig, TokenizersBackend

from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.gguf.file import GgufFile
from hf_exq.formats.gguf.tokenizer import read_generation_config, read_tokenizer, write_tokenizer
from hf_exq.formats.gguf.tokenizer.splitters import BY_NAME

KEY = "tokenizer.ggml."
SPACE = "\u2581"
ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, REST = r"[^\r\n\p{L}\p{N}]?", r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SIGNS = r"| ?[^\s\p{L}\p{N}]+"
CASED_REST = SIGNS + r"[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# Each name's pattern, as its maker's tokenizer.json has it, and whether whole words skip the merges.
PUBLISHED = {
    "llama-bpe": (rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}{SIGNS}{REST}", True),
    "dbrx": (rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}{SIGNS}{REST}", False),
    "qwen2": (rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}{SIGNS}{REST}", False),
    "qwen35": (rf"{ENDINGS}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+{REST}", False),
    "tekken": (rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}{CASED_REST}", True),
    "gpt-4o": (rf"{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?|\p{{N}}{{1,3}}{CASED_REST}", False),
    "smollm": ("digits", False),
    "gpt-2": (None, False),
}
ATOMS = [*"   \n\n\taaAbB12/.-'s\u00e9\u4e2d\U0001f600", "'ll", "'S", "\r\n", "345"]


def texts(count, seed=0, atoms=ATOMS):
    generator = random.Random(seed)
    return ["".join(generator.choices(atoms, k=generator.randrange(30))) for _ in range(count)]


def file_of(metadata):
    return GgufFile(Path("m.gguf"), metadata, {}, {})


def byte_level(pattern=None, takes_whole_words=False, **settings):
    """Its merges cross every boundary, so that a wrong cut shows in the tokens."""
    backend = Tokenizer(models.BPE(ignore_merges=takes_whole_words))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts(300), trainer)
    splits = [pre_tokenizers.Digits(True)] if pattern == "digits" else []
    if is_own := pattern not in (None, "digits"):
        splits.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not is_own)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, last]), decoders.ByteLevel()
    return TokenizersBackend(tokenizer_object=backend, **{"bos_token": "<b>", "eos_token": "<e>"} | settings)


def written(tokenizer, padding=0, generation=None):
    config = LlamaConfig(vocab_size=len(tokenizer) + padding, bos_token_id=None, eos_token_id=None)
    return {key: each.value for key, each in write_tokenizer(tokenizer, config, generation).items()}


def scored(**changes):
    """A SentencePiece vocabulary, with tied runs of spaces as in Llama 2."""
    words = ["".join(each) for size in (1, 2, 3) for each in itertools.product(f"{SPACE}ab", repeat=size)]
    words = [word for word in words if len(word) == 1 or word.strip(SPACE)]
    runs = [SPACE * size for size in range(2, 9)]
    special, spelt = ["<unk>", "<s>", "</s>"], [f"<0x{byte:02X}>" for byte in range(256)]
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[1] * len(words + runs)]
    scores = [0.0] * 259 + [-float(at) for at in random.Random(0).sample(range(99), len(words))] + [-1e9] * len(runs)
    keys = {"model": "llama", "tokens": special + spelt + words + runs, "scores": scores}
    keys |= {"token_type": list(map(int, types))} | changes
    return {KEY + name: value for name, value in keys.items() if value is not None}


def by_scores(metadata, text):
    """Joins the best neighbours, and of equal ones the leftmost, until none make a token."""
    tokens, pieces = metadata[KEY + "tokens"], list(text.replace(" ", SPACE))
    scores = dict(zip(tokens, metadata[KEY + "scores"], strict=True))
    while found := [(-scores[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(pieces)) if a + b in scores]:
        at = min(found)[1]
        pieces[at : at + 2] = ["".join(pieces[at : at + 2])]
    spelt = ([piece] if piece in scores else [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces)
    return [tokens.index(each) for each in itertools.chain(*spelt)]


def test_producers_files_give_their_tokens(shared):
    folders = sorted(path.parent for path in (shared / "gguf-checkpoints").glob("*/model.gguf"))
    assert folders
    for folder in folders:
        tokenizer, config = read_tokenizer(file := GgufFile.open(folder / "model.gguf")), read_generation_config(file)
        with safe_open(folder / "expected.safetensors", "pt") as expected:
            text, ids = expected.metadata()["text"], expected.get_tensor("input_ids")[0].tolist()
        again = read_tokenizer(file_of(written(tokenizer, generation=config)))
        assert tokenizer.encode(text) == again.encode(text) == ids, folder
        assert len(tokenizer) == file.tensors["token_embd.weight"].shape[0]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_pattern_gets_its_name_and_reads_back(name):
    own = byte_level(*PUBLISHED[name])
    own.add_tokens([AddedToken("<think>", normalized=False)])
    metadata = written(own, padding=3)
    assert metadata[KEY + "pre"] == name and metadata[KEY + "token_type"][-6:] == [3, 3, 4, 5, 5, 5]
    read, samples = read_tokenizer(file_of(metadata)), texts(200, 1, [*ATOMS, "<e>", "<think>"])
    assert (ids := read(samples).input_ids) == own(samples).input_ids
    assert read.batch_decode(ids, skip_special_tokens=True) == [text.replace("<e>", "") for text in samples]


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_merges_by_score(adds_space):
    metadata = scored(add_space_prefix=adds_space)
    tokenizer, start = read_tokenizer(file_of(metadata)), " " * adds_space
    again = read_tokenizer(file_of(rewritten := written(tokenizer)))
    assert rewritten[KEY + "model"] == "llama" and rewritten[KEY + "token_type"] == metadata[KEY + "token_type"]
    for text in filter(None, texts(200, atoms=[*"ab \n\u00e9", "ab", " " * 9])):
        ids = by_scores(metadata, start + text)
        assert tokenizer.encode(f"{text}</s>{text}") == again.encode(f"{text}</s>{text}") == [1, *ids, 2, *ids]
        assert tokenizer.decode([1, *ids], skip_special_tokens=True) == text


def test_deepseek_v2_cuts_at_cased_letters_signs_and_numbers():
    split = BY_NAME["deepseek-llm"].build().pre_tokenize_str
    text = "It 2024_\u0414a\u10d0 \u4e2d\u6587\u3002\nx  "
    words = ["It", " ", "2024", "_", "\u0414", "a", "\u10d0", " ", "\u4e2d\u6587", "\u3002", "\n", "x", "  "]
    assert [text[start:end] for _, (start, end) in split(text)] == words


def test_gemmas_added_runs_of_spaces_are_written_as_plain_tokens():
    own = read_tokenizer(file_of(scored(add_space_prefix=False)))
    own.add_tokens([AddedToken(SPACE * 2, normalized=False), AddedToken("<image>", special=True)])
    metadata = written(own, padding=-1)
    assert metadata[KEY + "token_type"][own.convert_tokens_to_ids(SPACE * 2)] == TokenType.NORMAL
    assert metadata[KEY + "model"] == "llama" and "<image>" not in metadata[KEY + "tokens"]


def test_gemma_4_merges_by_its_list_within_lines_and_always_starts_with_bos():
    tokens = ["<bos>", "a", SPACE, "\n", f"{SPACE}a", "a\n", "\n\n", "<0x62>"]
    keys = {"model": "gemma4", "tokens": tokens, "merges": ["a \n", f"{SPACE} a", "\n \n", "x y"], "bos_token_id": 0}
    tokenizer = read_tokenizer(
        file_of({KEY + name: value for name, value in keys.items()} | {KEY + "add_bos_token": False})
    )
    assert tokenizer.encode("a a\n\nb") == [0, 1, 4, 6, 7]


def test_the_file_or_the_caller_decides_what_frames_a_text():
    llama = {key: value for key, value in written(byte_level(*PUBLISHED["llama-bpe"])).items() if "add_" not in key}
    assert read_tokenizer(file_of(llama)).encode("") == [llama[KEY + "bos_token_id"]]
    assert read_tokenizer(file_of(llama | {KEY + "pre": "qwen2"})).encode("") == []
    assert read_tokenizer(file_of(scored(add_bos_token=False, add_eos_token=True))).encode("") == [2]
    assert read_tokenizer(file_of(scored()), add_eos_token=True).encode("") == [1, 2]
    assert read_tokenizer(file_of(scored()), add_bos_token=False).encode("") == []


def test_phi_3s_tokens_swallow_the_space_after_them():
    plain, phi = (read_tokenizer(file_of(scored() | {"general.name": name})) for name in ("Other", "Phi3"))
    assert phi.encode("</s>\n a<s> a") == plain.encode("</s>a<s> a") != plain.encode("</s>\n a<s> a")


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|start|>"], ["<|eot_id|>", "<|eom_id|>"]),
        (["<|end|>"], ["<|end|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
    ],
)
def test_end_tokens_are_known_by_their_text(added, ends):
    tokens = ["<e>", "</s>", *added]
    keys = {"model": "gpt2", "tokens": tokens, "token_type": [3, 1, *[3] * len(added)], "eos_token_id": 0}
    found = read_generation_config(file_of({KEY + name: value for name, value in keys.items()})).eos_token_id
    assert [tokens[at] for at in found] == ["<e>", *ends]


def test_templates_ends_and_sampling_survive_a_file_a_pickle_and_a_save(tmp_path):
    own = byte_level(chat_template={"default": "{{ bos_token }}a", "tool_use": "b"})
    settings = {"eos_token_id": [own.eos_token_id, 5, 6], "do_sample": True, "temperature": 0.7, "top_k": 20}
    file = file_of(metadata := written(own, generation=GenerationConfig(**settings)))
    assert (metadata[KEY + "eot_token_id"], metadata[KEY + "eom_token_id"]) == (5, 6)
    assert {name: getattr(read_generation_config(file), name) for name in settings} == settings
    pickle.loads(pickle.dumps(read_tokenizer(file))).save_pretrained(tmp_path)
    again = AutoTokenizer.from_pretrained(tmp_path)
    assert again.chat_template == own.chat_template and again(texts(20)).input_ids == own(texts(20)).input_ids
    assert again.apply_chat_template([{"role": "user", "content": ""}], tokenize=False) == "<b>a"


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (scored(model="bert"), "kind 'bert'"),
        (scored(model="gpt2", pre="new", merges=[]), "pre-tokenizer 'new'"),
        (scored(model="gpt2", pre="qwen2"), "merges is missing"),
        (scored(model=None), "holds no tokenizer"),
        (scored(tokens=["a", "a"]), "token 'a' twice"),
        (scored(tokens=[1]), "tokens holds 1"),
        (scored(scores=[0.0]), "scores has 1 entries"),
        (scored(scores=[float("nan")] * 999), "not finite"),
        (scored(bos_token_id="1"), "bos_token_id is '1'"),
        (scored() | {"tokenizer.chat_template.../x": ""}, "template has the name"),
    ],
)
def test_an_unknown_or_damaged_tokenizer_is_refused(metadata, message):
    with pytest.raises(CheckpointError, match=f"^m.gguf.*{message}"):
        read_tokenizer(file_of(metadata))


def test_a_tokenizer_that_llama_cpp_would_not_follow_is_refused():
    lower, framed, grown = byte_level(), byte_level(), byte_level()
    lower.backend_tokenizer.normalizer = normalizers.Lowercase()
    framed.backend_tokenizer.post_processor = processors.TemplateProcessing("a a $A", special_tokens=[("a", 64)])
    words = TokenizersBackend(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    cases = {"other tokens for 'Hello": lower, "frames a text": framed, "WordLevel": words}
    for message, tokenizer in (cases | {"other tokens for": byte_level(r"\p{N}{2}|\s|\p{L}+")}).items():
        with pytest.raises(ValueError, match=f"cannot be saved as GGUF.*{message}"):
            written(tokenizer)
    with pytest.raises(ValueError, match="'<e>' is not among.*resize_token_embeddings"):
        written(grown, padding=-1)


def test_a_difference_that_every_file_of_the_family_has_is_logged(caplog):
    own = byte_level(*PUBLISHED["qwen2"])
    own.backend_tokenizer.normalizer = normalizers.NFC()
    assert written(own)[KEY + "pre"] == "qwen2"
    assert "accents that are not composed" in caplog.text
