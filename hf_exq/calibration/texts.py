"""Turn calibration texts into batches of token ids."""

import itertools
from typing import Any

import torch
from transformers import AutoTokenizer

from hf_exq.corpus.documents import MOST_TOKENS, TOO_MUCH, Document
from hf_exq.corpus.tokens import token_stream
from hf_exq.formats.gguf import tokenizer as gguf_tokenizer
from hf_exq.formats.index import read_json
from hf_exq.loading.files.repository import Checkpoint, Repository
from hf_exq.log import logger

WINDOW = 512
BATCH_TOKENS = 1024
FEWEST_TOKENS = 16
ADVISED_TOKENS = 4096


def open_tokenizer(name: str, problem: str, errors: tuple[type[Exception], ...], **hub_options: Any) -> Any:
    """Loads a tokenizer. Raises `problem` as a ValueError if it is empty, or if loading raises one of `errors`."""
    repository = Repository(name, hub_options)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **repository.options)
    except errors as error:
        raise ValueError(f"{problem} transformers said: {error}") from error
    # For some models, transformers makes up for missing files with a tokenizer that drops every word.
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
        raise ValueError(problem)
    # Older vision models have their template only in this file of the processor's.
    if not tokenizer.chat_template and (path := repository.fetch("chat_template.json")):
        tokenizer.chat_template = saved.get("chat_template") if isinstance(saved := read_json(path), dict) else None
    return tokenizer


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    if checkpoint.gguf:
        return gguf_tokenizer.read_tokenizer(checkpoint.gguf)
    problem = (
        f"{checkpoint.name} has no usable tokenizer for the calibration texts. "
        'Copy in the tokenizer files, or use calibration="self".'
    )
    options = {key: value for key, value in checkpoint.hub_options.items() if value is not None}
    return open_tokenizer(checkpoint.name, problem, (OSError, ValueError), **options)


def in_batches(windows: torch.Tensor, tokens: int = BATCH_TOKENS) -> list[torch.Tensor]:
    return list(windows.split(max(1, tokens // windows.shape[1])))


def regrouped(batches: list[torch.Tensor], tokens: int) -> list[torch.Tensor]:
    """Joins neighbours whose rows are equally long, into batches of up to that many tokens."""
    runs = [torch.cat(list(run)) for _, run in itertools.groupby(batches, lambda batch: batch.shape[1])]
    return [batch for run in runs for batch in in_batches(run, tokens)]


def tokenize_texts(texts: list[Document], tokenizer: Any, config: Any) -> list[torch.Tensor]:
    """Joins the texts, and cuts them into [windows, tokens] batches. Only the last window may be shorter."""
    if config.is_encoder_decoder:
        raise ValueError('calibration texts need a model with one stack of layers. Use calibration="self".')
    settings = config.get_text_config()
    start, stream = token_stream(texts, tokenizer)
    ids = torch.tensor(stream, dtype=torch.int64, device="cpu")
    if len(ids) < FEWEST_TOKENS:
        raise ValueError(f'The calibration texts have only {len(ids)} tokens. Give more, or use calibration="self".')
    if len(ids) > MOST_TOKENS:
        raise ValueError(TOO_MUCH)
    if ids.max() >= settings.vocab_size:
        raise ValueError(
            f"The tokenizer gives token {int(ids.max())}, but the model has only {settings.vocab_size}. "
            "Copy in the tokenizer files that belong to this model."
        )
    if len(ids) < ADVISED_TOKENS:
        logger.warning(
            "hf-exq: the calibration texts have only %d tokens. Give at least %d, or better 32,768.",
            len(ids), ADVISED_TOKENS,
        )  # fmt: skip
    length = min(WINDOW, getattr(settings, "max_position_embeddings", None) or WINDOW) - len(start)
    whole = len(ids) // length * length
    batches = [*in_batches(ids[:whole].view(-1, length)), ids[None, whole:]]
    prefix = torch.tensor(start, dtype=torch.int64, device="cpu")
    return [torch.cat([prefix.expand(len(batch), -1), batch], dim=1) for batch in batches if batch.numel()]
