"""The scheduler's inputs and outputs: jobs, limits and updates."""

import dataclasses
import enum
from array import array
from pathlib import Path
from typing import Any, NamedTuple, Protocol

GPU_BATCH_SIZE, GPU_STEP_TOKENS = 256, 2048
# On a CPU a row costs no less in a step larger than this, which would only keep answers and new requests waiting.
CPU_BATCH_SIZE = CPU_ROWS = 64


class SchedulerLimits(NamedTuple):
    """A size of 0 stands for the device's default."""

    batch_size: int = 0  # the most sequences in a step
    step_tokens: int = 0
    kv_bytes: int | None = None  # By default the KV cache may take a share of the free memory.
    kv_bits: int = 16
    reuses_prefixes: bool = True
    # Prefixes are reused in whole steps of this many tokens. With small steps, a client could learn another's prompt
    # token by token, from `cached_tokens` or from the time that an answer takes.
    reuse_step: int = 32
    tokens_beside_answers: int = 0  # the most tokens of prompts in a step that running answers wait for

    def with_defaults(self, is_cpu: bool) -> "SchedulerLimits":
        batch_size = self.batch_size or (CPU_BATCH_SIZE if is_cpu else GPU_BATCH_SIZE)
        step_tokens = self.step_tokens or (batch_size + 3 * CPU_ROWS if is_cpu else GPU_STEP_TOKENS)
        beside = self.tokens_beside_answers or (CPU_ROWS if is_cpu and not self.step_tokens else step_tokens)
        return self._replace(batch_size=batch_size, step_tokens=step_tokens, tokens_beside_answers=beside)


class SchedulerStats(NamedTuple):
    running: int = 0
    waiting: int = 0
    preemptions: int = 0
    kv_bytes: int = 0  # in use, including the prefixes and the stored adapters that are kept for reuse
    kv_budget: int = 0


class Sampling(NamedTuple):
    """A job's sampling settings, in the order in which they apply. The defaults mean greedy decoding."""

    bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    temperature: float = 0.0  # 0 means greedy.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int = 0

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)

    def for_choice(self, seed: int, index: int) -> "Sampling":
        """Seeds the choice at `index`. Seeds lie far apart, so a request with the next seed repeats no choice."""
        return self._replace(seed=(seed + index * 0xD1B54A32D192ED03) % (1 << 64))


Version = tuple[tuple[Any, ...], ...]  # each file's name, and the numbers that change when it does


class StoredAdapter(NamedTuple):
    """One version of an adapter in a folder, which is loaded when a job needs it."""

    name: str
    root: Path
    version: Version

    @property
    def folder(self) -> Path:
        return self.root / self.name


Adapter = str | StoredAdapter | None  # A string is PEFT's name for an adapter that the model came with.


class Constraint(Protocol):
    """A grammar that limits the next token. Both methods raise ValueError if it cannot go on."""

    def allowed(self) -> bytes | None:
        """Returns one bit for each token, padded to whole 32-bit words, or None if the next token is free."""

    def advance(self, token: int) -> bool:
        """Consumes a token, and returns True if nothing may follow it."""


class End(enum.Enum):
    END_TOKEN = enum.auto()
    COMPLETE = enum.auto()  # The constraint allows nothing more.
    LENGTH = enum.auto()
    REFUSED = enum.auto()  # The request is at fault.
    FAILED = enum.auto()


class Score(NamedTuple):
    """Log probabilities under the model itself, before any sampling settings."""

    chosen: float
    best: list[tuple[int, float]]


class Update(NamedTuple):
    job: int
    token: int | None
    end: End | None = None
    score: Score | None = None
    error: str | None = None
    reused: int = 0  # prompt tokens taken from the prefix cache; only set with the first token
    prompt_scores: list[Score] | None = None  # from the prompt's second token on; only set with the first token


@dataclasses.dataclass(eq=False, slots=True)
class Job:
    """One sequence to generate."""

    id: int
    prompt: array  # token ids, with typecode "i"
    max_tokens: int
    sampling: Sampling = Sampling()  # noqa: RUF009
    end_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0  # No end token is drawn before this many tokens.
    adapter: Adapter = None
    best_count: int | None = None  # how many alternatives a `Score` has; None for no scores
    scores_prompt: bool = False
    constraint: Constraint | None = None
    images: dict[str, Any] | None = None  # the processor's other outputs
    cache_scope: bytes = b""  # Only jobs with equal scopes share prefixes.
    is_cancelled: bool = False
    answer: array = dataclasses.field(default_factory=lambda: array("i"))

    @property
    def answered(self) -> int:
        return len(self.answer)

    @property
    def may_end(self) -> bool:
        return self.answered >= self.min_tokens or not self.end_tokens

    def accept(self, token: int, score: Score | None) -> Update:
        self.answer.append(token)
        end = None
        try:
            if token in self.end_tokens:
                end = End.END_TOKEN
            elif self.constraint is not None and self.constraint.advance(token):
                end = End.COMPLETE
            elif self.answered >= self.max_tokens:
                end = End.LENGTH
        except ValueError as error:
            return self.ended(End.REFUSED, error)
        return Update(self.id, token, end, score)

    def ended(self, end: End, error: object) -> Update:
        return Update(self.id, None, end, error=str(error) or type(error).__name__)


NO_DISTRIBUTION = "The model's scores have a NaN or inf, or every token is ruled out. If it is float16, try bfloat16."
