"""Calibration texts as batches of token ids."""

from typing import Any

import torch
from transformers import AutoTokenizer

from hf_exq.loading.repository import Checkpoint
from hf_exq.log import logger

WINDOW = 512
FEWEST_TOKENS = 16
ADVISED_TOKENS = 4096
MOST_TOKENS = 1 << 19  # their activations stay in host memory: 24 GB for an 8B model
_MOST_CHARACTERS = 8 * MOST_TOKENS
_TOO_MUCH = (
    f"calibration takes at most {MOST_TOKENS:,} tokens and {_MOST_CHARACTERS:,} characters. 32,768 tokens are enough."
)


def check_texts(texts: object) -> None:
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        given = f"{texts!r:.60}"
        raise ValueError(f'calibration must be "self", None or a list of texts, not {given}.')
    if not any(text.strip() for text in texts):
        raise ValueError('calibration has no text. Give some, or use calibration="self".')
    if sum(map(len, texts)) > _MOST_CHARACTERS:
        raise ValueError(_TOO_MUCH)


def open_tokenizer(name: str, problem: str, errors: tuple[type[Exception], ...], **hub_options: Any) -> Any:
    """`problem` is the message for an empty tokenizer, and for these of transformers' errors."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub_options)
    except errors as error:
        raise ValueError(f"{problem} transformers said: {error}") from error
    # For some models, transformers makes up for missing files with a tokenizer that drops every word.
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
        raise ValueError(problem)
    return tokenizer


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    problem = (
        f"{checkpoint.name} has no usable tokenizer for the calibration texts. "
        'Copy in the tokenizer files, or use calibration="self".'
    )
    options = {key: value for key, value in checkpoint.hub_options.items() if value is not None}
    return open_tokenizer(checkpoint.name, problem, (OSError, ValueError), **options)


def tokenize_texts(texts: list[str], tokenizer: Any, config: Any) -> list[torch.Tensor]:
    """The texts end to end, cut into windows, as [windows, tokens] batches. Only the last window may be shorter."""
    check_texts(texts)
    if config.is_encoder_decoder:
        raise ValueError('calibration texts need a model with one stack of layers. Use calibration="self".')
    settings = config.get_text_config()
    encoded = tokenizer([text for text in texts if text.strip()], verbose=False)["input_ids"]
    # A model that is used to a start token behaves differently without it, so every window gets one.
    start = [tokenizer.bos_token_id] if encoded[0][:1] == [tokenizer.bos_token_id] else []
    ids = torch.tensor([token for text in encoded for token in text][len(start) :], dtype=torch.int64, device="cpu")
    if len(ids) < FEWEST_TOKENS:
        raise ValueError(f'The calibration texts have only {len(ids)} tokens. Give more, or use calibration="self".')
    if len(ids) > MOST_TOKENS:
        raise ValueError(_TOO_MUCH)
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
    batches = [*ids[:whole].view(-1, length).split(2), ids[None, whole:]]
    prefix = torch.tensor(start, dtype=torch.int64, device="cpu")
    return [torch.cat([prefix.expand(len(batch), -1), batch], dim=1) for batch in batches if batch.numel()]
