"""The kinds of row in a family's table of settings. Each reads config fields from a file's keys, and writes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hf_exq.formats.gguf.families.header import Sink, Source

Fields = dict[str, Any]  # a config's arguments, as far as earlier rows have read them
SLIDING, FULL, DELTA = "sliding_attention", "full_attention", "linear_attention"
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_KEY_HEADS = "attention.head_count_kv"
_MAX_BLOCKS = 512  # as in llama.cpp


class Setting:
    def read(self, source: Source, fields: Fields) -> None:
        raise NotImplementedError

    def write(self, config: Any, sink: Sink) -> None:
        """Writes nothing, by default: the setting then follows from the tensors or from other keys."""

    def effective(self, config: Any) -> Fields:
        """Returns what to compare in place of fields that the file keeps only the effect of."""
        return {}


@dataclass(frozen=True)
class _Key(Setting):
    key: str
    field: str
    default: Any = None  # llama.cpp's, or a function of the fields that gives it. None makes the key required.

    def _default(self, fields: Fields) -> Any:
        return self.default(fields) if callable(self.default) else self.default


@dataclass(frozen=True)
class Count(_Key):
    least: int = 1

    def read(self, source: Source, fields: Fields) -> None:
        fields[self.field] = source.count(self.key, self._default(fields), self.least)

    def write(self, config: Any, sink: Sink) -> None:
        sink.put(self.key, int(getattr(config, self.field, None) or 0))


class CountOrNone(Count):
    """A count that the file leaves out, or gives as 0, where the config has None."""

    def read(self, source: Source, fields: Fields) -> None:
        fields[self.field] = source.count(self.key, 0, least=0) or None


class Number(_Key):
    def read(self, source: Source, fields: Fields) -> None:
        fields[self.field] = source.number(self.key, self._default(fields))

    def write(self, config: Any, sink: Sink) -> None:
        if (value := getattr(config, self.field)) is not None:
            sink.put(self.key, float(value))


class NumberOrNone(Number):
    """A number that the file leaves out, or gives as 0, where the config has None."""

    def read(self, source: Source, fields: Fields) -> None:
        fields[self.field] = source.number(self.key, 0.0, may_be_zero=True) or None


class Flag(_Key):
    def read(self, source: Source, fields: Fields) -> None:
        fields[self.field] = source.flag(self.key, self.default)

    def write(self, config: Any, sink: Sink) -> None:
        sink.put(self.key, bool(getattr(config, self.field)))


@dataclass(frozen=True)
class Implied(Setting):
    """A field that no key states, since llama.cpp's code for the architecture fixes it."""

    field: str
    value: Callable[[Fields], Any]

    def read(self, source: Source, fields: Fields) -> None:
        fields[self.field] = self.value(fields)


@dataclass(frozen=True)
class Present(Setting):
    """A field that is true if a layer has any of these tensors."""

    field: str
    names: tuple[str, ...]

    def read(self, source: Source, fields: Fields) -> None:
        layers = range(fields["num_hidden_layers"])
        fields[self.field] = any(f"blk.{index}.{name}" in source.shapes for index in layers for name in self.names)


@dataclass(frozen=True)
class Constant(Setting):
    """A key without a field. It is written with its first value, and any of its values is read."""

    key: str
    values: tuple[Any, ...]

    def read(self, source: Source, fields: Fields) -> None:
        source.expect(self.key, *self.values)

    def write(self, config: Any, sink: Sink) -> None:
        sink.put(self.key, self.values[0])


@dataclass(frozen=True)
class Unused(Setting):
    """Keys that converters write, and that change nothing in this architecture. A name may be a prefix."""

    prefixes: tuple[str, ...]

    def read(self, source: Source, fields: Fields) -> None:
        source.used_keys.update(key for key in source.values if key.startswith(self.prefixes))


@dataclass(frozen=True)
class WithoutEffect(Setting):
    """Fields that the file does not hold, and that do not change this family's answers."""

    names: tuple[str, ...]

    def read(self, source: Source, fields: Fields) -> None:
        """Leaves them at their defaults."""

    def effective(self, config: Any) -> Fields:
        return dict.fromkeys(self.names)


class Blocks(Setting):
    """The count of layers. Layers that predict further tokens come last, and are left out."""

    def read(self, source: Source, fields: Fields) -> None:
        blocks, predicting = source.count("block_count"), source.count("nextn_predict_layers", 0, least=0)
        if blocks > min(len(source.shapes), _MAX_BLOCKS):
            raise source.bad_value("block_count", f"less than its {len(source.shapes)} tensors and {_MAX_BLOCKS + 1}")
        if predicting >= blocks:
            raise source.bad_value("nextn_predict_layers", f"less than its {blocks} blocks")
        fields["num_hidden_layers"] = blocks - predicting
        skipped = {str(index) for index in range(blocks - predicting, blocks)}
        source.used_tensors.update(n for n in source.shapes if n.startswith("blk.") and n.split(".")[1] in skipped)

    def write(self, config: Any, sink: Sink) -> None:
        sink.put("block_count", config.num_hidden_layers)


class Vocabulary(Setting):
    """The embedding gives the vocabulary's size, and is the head too if the file has no other."""

    def read(self, source: Source, fields: Fields) -> None:
        source.get("vocab_size", 0)
        fields["vocab_size"] = max(source.shapes.get(EMBEDDING, (1,))[0], 1)
        fields["tie_word_embeddings"] = HEAD not in source.shapes

    def write(self, config: Any, sink: Sink) -> None:
        sink.put("vocab_size", config.vocab_size)


@dataclass(frozen=True)
class Heads(Setting):
    """The counts and the size of attention's heads."""

    fill_width: bool = False  # llama.cpp takes the query heads together to be as wide as the model

    def read(self, source: Source, fields: Fields) -> None:
        heads = fields["num_attention_heads"] = source.count("attention.head_count")
        fields["num_key_value_heads"] = source.count("attention.head_count_kv", heads)
        if heads % fields["num_key_value_heads"]:
            raise source.bad_value("attention.head_count_kv", f"a divisor of its {heads} heads")
        fields["head_dim"] = read_head_size(source, "", fields["hidden_size"] // heads)

    def write(self, config: Any, sink: Sink) -> None:
        size = head_size(config)
        if self.fill_width and size * config.num_attention_heads != config.hidden_size:
            raise sink.refuse("head_dim", size, "it is hidden_size / num_attention_heads")
        sink.put("attention.head_count", config.num_attention_heads)
        sink.put("attention.head_count_kv", config.num_key_value_heads)
        write_head_size(sink, "", size)


def read_some_heads(source: Source, fields: Fields) -> list[bool]:
    """Reads the heads of a model whose other mixers have 0 key heads, and returns whether each layer attends."""
    heads = fields["num_attention_heads"] = source.count("attention.head_count")
    counts = source.layer_counts(_KEY_HEADS, fields["num_hidden_layers"], heads)
    if len(set(counts) - {0}) != 1 or heads % max(counts):
        raise source.refuse(_KEY_HEADS)
    fields["num_key_value_heads"] = max(counts)
    fields["head_dim"] = read_head_size(source, "", fields["hidden_size"] // heads)
    return [count > 0 for count in counts]


def write_some_heads(config: Any, sink: Sink, attends: list[bool], fill_width: bool = False) -> None:
    Heads(fill_width).write(config, sink)
    sink.put(_KEY_HEADS, [config.num_key_value_heads if each else 0 for each in attends])


def read_head_size(source: Source, suffix: str, default: int | None) -> int:
    size = source.count(f"attention.key_length{suffix}", default)
    source.expect(f"attention.value_length{suffix}", size)
    return size


def write_head_size(sink: Sink, suffix: str, size: int) -> None:
    sink.put(f"attention.key_length{suffix}", size)
    sink.put(f"attention.value_length{suffix}", size)


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@dataclass(frozen=True)
class Experts(Setting):
    count: str  # the fields' names
    chosen: str = "num_experts_per_tok"

    def read(self, source: Source, fields: Fields) -> None:
        fields[self.count], fields[self.chosen] = source.count("expert_count"), source.count("expert_used_count")
        if fields[self.chosen] > fields[self.count]:
            raise source.bad_value("expert_used_count", f"at most its {fields[self.count]} experts")

    def write(self, config: Any, sink: Sink) -> None:
        sink.put("expert_count", getattr(config, self.count))
        sink.put("expert_used_count", getattr(config, self.chosen))


@dataclass(frozen=True)
class Windows(Setting):
    """Sliding windows, in all layers but the last of each period. A file may list the layers instead."""

    period: int | None  # llama.cpp's default. None if it wants the list.
    default: int | None = None  # the window, if the file has none. 0 turns windows off.

    def read(self, source: Source, fields: Fields) -> None:
        key, layers = "attention.sliding_window_pattern", fields["num_hidden_layers"]
        window = source.count("attention.sliding_window", self.default, least=int(self.default != 0))
        if self.period is None or isinstance(source.values.get(key), list):
            sliding = source.flags(key, layers)
        else:
            sliding = not_last_of(source.count(key, self.period, least=0), layers)
        fields["layer_types"] = [SLIDING if window and each else FULL for each in sliding]
        if window:
            fields["sliding_window"] = window

    def write(self, config: Any, sink: Sink) -> None:
        sliding = [kind == SLIDING for kind in config.layer_types]
        if any(sliding) or self.default != 0:
            sink.put("attention.sliding_window", config.sliding_window or config.max_position_embeddings)
            if self.period is None:
                sink.put("attention.sliding_window_pattern", sliding)
            elif sliding != not_last_of(self.period, len(sliding)):
                sink.put("attention.sliding_window_pattern", period_of(sliding))


def not_last_of(period: int, layers: int) -> list[bool]:
    """For each layer, whether it is not the last of its period. A period of 0 never ends."""
    return [not period or (index + 1) % period != 0 for index in range(layers)]


def period_of(flags: list[bool]) -> int:
    return [*flags, False].index(False) + 1


def sizes(epsilon: str) -> tuple[Setting, ...]:
    """Returns the rows that most families start with. `epsilon` names the field of its norms' epsilon."""
    return *OUTLINE, Number("attention.layer_norm_rms_epsilon", epsilon), Unused(("attention.layer_norm_epsilon",))


OUTLINE = (
    Blocks(),
    Vocabulary(),
    Count("context_length", "max_position_embeddings"),
    Count("embedding_length", "hidden_size"),
)
SIZES = sizes("rms_norm_eps")
MLP_WIDTH = Count("feed_forward_length", "intermediate_size")
EXPERT_WIDTH = Count(
    "expert_feed_forward_length",
    "moe_intermediate_size",
    lambda fields: fields.get("intermediate_size", 0) // fields["num_experts_per_tok"],
)
ATTENTION_BIAS = Present("attention_bias", ("attn_q.bias", "attn_qkv.bias"))
