"""The pre-tokenizers that `tokenizer.ggml.pre` names, which cut a text into words before bytes are merged."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers


class Splitter(NamedTuple):
    names: tuple[str, ...]  # A new file gets the first.
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it left.
    takes_whole_words: bool = False  # whether a word that is a token skips the merges
    adds_start: bool = False  # whether a text starts with BOS, where the file does not say

    def build(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(most_digits: int, letter: str = r"\p{L}") -> str:
    """GPT-4's pattern."""
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|\p{{N}}{{1,{most_digits}}}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(most_digits: int, ending: str = "") -> str:
    """GPT-4o's pattern as llama.cpp has it, where only ASCII letters have a case and a combining mark ends a word."""
    upper, lower = r"[^\P{L}a-z]", r"[^\P{L}A-Z]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|\p{{N}}{{1,{most_digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_EAST_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_PUNCTUATION = r"\p{P}$+<=>^~|"
_DEEPSEEK_3 = (
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)
# DeepSeek V2 lists the letters that have a case, but for these ranges, which are mostly later additions to Unicode.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab6f"
    "\U00010570-\U000105bc\U00010d40-\U00010d8f\U00016e40-\U0001dfff]]"
)
_DEEPSEEK_2 = (
    r"[\r\n]", rf"\s?{_CASED}+", "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+", r"\s+\z",
    _EAST_ASIAN, r"\p{N}+",
)  # fmt: skip
SPLITTERS = (
    Splitter(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2"),
        (_words(3),), takes_whole_words=True, adds_start=True,
    ),
    Splitter(("dbrx", "smaug-bpe", "chatglm-bpe"), (_words(3),)),
    Splitter(("glm4", "glm5"), (_words(3),), takes_whole_words=True),
    Splitter(
        ("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "kormo", "f2llmv2", "hunyuan", "solar-open", "grok-2"),
        (_words(1),),
    ),
    Splitter(("qwen35",), (_words(1, r"\p{L}\p{M}"),)),
    Splitter(("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"), (r"\p{N}", _GPT2)),
    Splitter(
        ("gpt-2", "phi-2", "olmo", "mpt", "jais", "gigachat", "a.x-4.0", "mellum", "exaone4", "trillion",
         "granite-docling"),
        (_GPT2,),
    ),
    Splitter(("tekken",), (_cased_words(1),), takes_whole_words=True, adds_start=True),
    Splitter(("gpt-4o", "llama4", "kanana2", "minimax-m2"), (_cased_words(3, f"(?:{_CONTRACTION})?"),)),
    Splitter(("deepseek-v3", "hunyuan-dense", "joyai-llm"), (r"\p{N}{1,3}", _HAN_AND_KANA, _DEEPSEEK_3)),
    Splitter(("deepseek-llm",), _DEEPSEEK_2),
    Splitter(("deepseek-coder",), (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}")),
    Splitter(("falcon",), (f"[{_PUNCTUATION}`]+", _GPT2, "[0-9]{3}")),
    Splitter(("default",), (f"[{_PUNCTUATION}]+", _GPT2, r"\p{N}+", "[0-9]{3}")),  # for a file that names none
)  # fmt: skip
BY_NAME = {name: splitter for splitter in SPLITTERS for name in splitter.names}
