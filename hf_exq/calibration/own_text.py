"""Text that a model writes itself, to calibrate on: prose, chats, code and other languages."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, LogitsProcessorList
from transformers.utils.logging import tqdm

from hf_exq.corpus.tokens import render_chat
from hf_exq.loading.offloading import execution_device

ROWS = 32  # A step costs about the same up to this batch size, and the KV cache stays small.
MOST_TOKENS, LONGEST = 65536, 256
SMALL_MODEL = 1 << 31  # weights

_QUESTIONS = (
    "What", "Write a function", "Explain", "How do I", "Solve", "Translate", "Summarize", "I am", "Why", "List",
    "Write a story", "Fix this code:", "Can you", "If", "Extract as JSON:", "请", "¿Cómo", "Warum",
)  # fmt: skip
_CODE = (
    "import os\nimport sys\n\n\ndef", "#include <stdio.h>\n\nstatic", "export async function", "    def __init__(self,",
    "import java.util.List;\n\npublic class", '"""\n\nimport re\n\n\nclass', "SELECT id,", '{\n  "name":',
    '<div class="', "#!/bin/bash\nset -e\n", "use std::io;\n\nfn", "        if not self.", "\\begin{align}\n",
    "package main\n\nimport (",
)  # fmt: skip
_LANGUAGES = (
    "在过去的几年里", "Die Geschichte der", "La ville de", "Los investigadores han", "По данным", "これは",
    "O governo do", "Il primo giorno", "في عام", "오늘은", "भारत में", "Trong những năm", "Het is een", "Jest to",
    "Bu nedenle", "Pada tahun",
)  # fmt: skip


class Budget(NamedTuple):
    texts: int
    length: int

    @property
    def tokens(self) -> int:
        return self.texts * self.length

    @classmethod
    def of(cls, config: Any, weights: int, is_thorough: bool, on_gpu: bool) -> "Budget":
        """A thorough calibration has a token for every 1,024 weights, within limits.

        A GPU gives a small model twice as many. It loses most by quantizing, and more text costs it only seconds.
        """
        if not is_thorough:
            return cls(ROWS, 30)
        tokens = min(max(weights // 1024, 64 * ROWS), MOST_TOKENS) * (2 if on_gpu and weights <= SMALL_MODEL else 1)
        length = min(tokens // ROWS, LONGEST, getattr(config, "max_position_embeddings", None) or LONGEST)
        return cls(tokens // length, length)


def writes_text(model: Any) -> bool:
    return model.can_generate() and model.main_input_name == "input_ids"


def _open_chat(tokenizer: Any) -> str | None:
    """Returns a chat's text up to the user's first word. The model writes the rest of the question too."""
    with contextlib.suppress(Exception):  # A template is a program, and can raise anything.
        before, found, _ = render_chat(tokenizer, [{"role": "user", "content": "exq"}], tokenize=False).partition("exq")
        return before if found else None
    return None


def _openings(model: Any, tokenizer: Any, budget: Budget, generator: torch.Generator) -> list[list[int]]:
    """Returns each text's first tokens. At least half are random, which spreads them over all subjects and experts."""
    size, first = len(model.get_input_embeddings().weight), model.generation_config.bos_token_id
    has_start = isinstance(first, int) and 0 <= first < size and (not tokenizer or first in tokenizer.encode("a"))
    tokens = torch.randint(size, (budget.texts,), generator=generator, device="cpu").tolist()
    openings = [[first] * has_start + [token] for token in tokens]
    if tokenizer is None:
        return openings
    chat = _open_chat(tokenizer) if tokenizer.chat_template else None
    chats = [tokenizer.encode(chat + each, add_special_tokens=False) for each in _QUESTIONS] if chat else []
    code, languages = (
        [[first] * has_start + tokenizer.encode(each, add_special_tokens=False) for each in texts]
        for texts in (_CODE, _LANGUAGES)
    )
    for place, kind in ((1, chats), (3, code), (5, languages)):
        fitting = [each for each in kind if 0 < len(each) <= budget.length // 2 and max(each) < size]
        for row, opening in zip(range(place, budget.texts, 8), itertools.cycle(fitting)):
            openings[row] = opening
    return openings


@contextlib.contextmanager
def _attributes_restored(model: Any) -> Iterator[None]:
    """Restores the modules' attributes afterwards, since some models keep position offsets between calls."""
    before = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for attributes, earlier in before:
            attributes.update(earlier)


def _continued(model: Any, openings: list[list[int]], draws: torch.Tensor, progress: Any) -> torch.Tensor:
    """`draws` has a uniform number for each token. An opening's tokens are forced in turn, so no row is padded."""
    device, own, length = execution_device(model.get_input_embeddings()), model.generation_config, draws.shape[1]
    forced = torch.tensor([each + [-1] * (length - len(each)) for each in openings], device=device)
    draws, shortest = draws.to(device), min(map(len, openings))
    prompts, places, totals = forced[:, :shortest], iter(range(shortest, length)), list[torch.Tensor]()

    def draw(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        sums, place = scores.float().softmax(1).cumsum(1).to(device), next(places)
        totals.append(sums[:, -1:].clone())
        drawn = torch.searchsorted(sums, draws[:, place, None] * totals[-1], right=True).clamp_(max=sums.shape[1] - 1)
        tokens = forced[:, place, None].where(forced[:, place, None] >= 0, drawn)
        progress.update(len(openings))
        return torch.zeros_like(scores).scatter_(1, tokens.to(scores.device), 1.0)

    # The checkpoint's own settings could ask for beams, penalties or compilation.
    plain = GenerationConfig(
        max_new_tokens=length - shortest,
        pad_token_id=0,
        bos_token_id=own.bos_token_id,
        decoder_start_token_id=own.decoder_start_token_id,
    )
    progress.update(prompts.numel())
    with _attributes_restored(model):
        model.generation_config = plain
        inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
        text = model.generate(**inputs, generation_config=plain, logits_processor=LogitsProcessorList([draw]))
    if not torch.cat(totals).isfinite().all():
        raise FloatingPointError(f"the activations of {type(model).__name__} overflow or are NaN in {model.dtype}")
    return text.cpu()


def write_text(model: Any, budget: Budget, tokenizer: Any = None, rows: int = ROWS) -> torch.Tensor:
    """Returns [texts, length] tokens, sampled at temperature 1. Without a tokenizer, all texts start at random.

    They are the same each time, and the user's random state is left alone.
    """
    generator = torch.Generator().manual_seed(0)
    openings = _openings(model, tokenizer, budget, generator)
    draws = torch.rand(budget, generator=generator, device="cpu")
    with tqdm(total=draws.numel(), desc="Writing calibration text", unit="token") as progress:
        batches = (slice(first, first + rows) for first in range(0, budget.texts, rows))
        return torch.cat([_continued(model, openings[own], draws[own], progress) for own in batches])
