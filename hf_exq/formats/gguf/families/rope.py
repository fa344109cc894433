"""RoPE's settings, which a GGUF file spreads over keys and tensors of factors."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from hf_exq.formats.gguf.families.header import Sink, Source
from hf_exq.formats.gguf.families.settings import FULL, SLIDING, Fields, Setting, head_size

DIVISORS = "rope_freqs.weight"
_LONG, _SHORT = "rope_factors_long.weight", "rope_factors_short.weight"
_TYPE, _FACTOR, _ORIGINAL = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"
GAIN, LOG_MULTIPLIER = "rope.scaling.attn_factor", "rope.scaling.yarn_log_multiplier"
_TRUNCATES = "rope.scaling.yarn_truncate"  # Newer converters write it, and llama.cpp does not read it.
_UNROTATED = 1e30  # the divisor of a pair that RoPE leaves alone
_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}

Parameters = dict[str, Any]  # transformers' rope_parameters
PLAIN = ("default", "linear", "yarn")
ANY = (*PLAIN, "llama3", "longrope")


@dataclass(frozen=True)
class Rope(Setting):
    kinds: tuple[str, ...] = PLAIN  # the types of RoPE that llama.cpp and transformers both run in this family
    partial: bool = False  # RoPE may leave out a part of each head
    by_layer_type: bool = False  # layers with windows have an unscaled RoPE of their own
    sliding_base: float | None = None  # its default base. With None, llama.cpp always uses the other layers' base.
    truncates: bool = True  # YaRN rounds its range of frequencies. In llama.cpp it always does.
    tunable_yarn: bool = False  # llama.cpp reads YaRN's betas and log multiplier

    def read(self, source: Source, fields: Fields) -> None:
        size = fields["head_dim"]
        rotated = source.count("rope.dimension_count", size)
        if rotated % 2 or rotated > size or (rotated < size and not self.partial):
            raise source.refuse("rope.dimension_count" if "rope.dimension_count" in source else "attention.key_length")
        base = read_base(source, "rope.freq_base")
        rope = {"rope_theta": base, **self._read_scaling(source, base, rotated, fields["max_position_embeddings"])}
        if self.partial:
            rope["partial_rotary_factor"] = share_of(rotated, size)
        if self.by_layer_type:
            sliding = read_base(source, "rope.freq_base_swa", self.sliding_base or base)
            rope = {FULL: rope, SLIDING: {"rope_type": "default", "rope_theta": sliding}}
        elif source.number("rope.freq_base_swa", base) != base:
            raise source.refuse("rope.freq_base_swa")
        fields["rope_parameters"] = rope

    def _read_scaling(self, source: Source, base: float, rotated: int, context: int) -> Parameters:
        source.expect(_TYPE, "linear", "none", *(kind for kind in ("yarn", "longrope") if kind in self.kinds))
        kind, original = source.get(_TYPE, "linear"), source.count(_ORIGINAL, 0, least=0) or context
        factor = source.number(_FACTOR, source.number("rope.scale_linear", 0.0, True), True)
        factor = factor if factor and kind != "none" else 1.0
        source.flag("rope.scaling.finetuned", False)
        if kind == "yarn":
            return self._read_yarn(source, factor, original)
        if "longrope" in self.kinds and (kind == "longrope" or _LONG in source.shapes):
            short, long = (source.factors(name, rotated // 2) * factor for name in (_SHORT, _LONG))
            if original < 2:
                raise source.bad_value(_ORIGINAL, "a context's length")
            return _longrope(short, long, source.number(GAIN, 1.0), original, context)
        source.expect(GAIN, 1.0)
        if "llama3" in self.kinds and DIVISORS in source.shapes:
            return _from_divisors(source.factors(DIVISORS, rotated // 2) * factor, base, context)
        if factor == 1:
            return {"rope_type": "default"}
        if "linear" not in self.kinds:
            raise source.refuse(_FACTOR if _FACTOR in source else "rope.scale_linear")
        return {"rope_type": "linear", "factor": factor}

    def _read_yarn(self, source: Source, factor: float, original: int) -> Parameters:
        source.expect("rope.scaling.yarn_ext_factor", 1.0)
        rope = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
        rope |= {name: source.number(f"rope.scaling.yarn_{name}", default) for name, default in _BETAS.items()}
        if not source.flag(_TRUNCATES, self.truncates):
            rope["truncate"] = False
        if self.tunable_yarn and (multiplier := source.number(LOG_MULTIPLIER, 0.0, may_be_zero=True)):
            rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
        # The converter stores transformers' attention_factor here. A value below 1 is a config's attn_factor instead,
        # which neither transformers nor llama.cpp applies.
        if (stated := source.number("rope.scaling.yarn_attn_factor", 0.0, may_be_zero=True)) >= 1:
            rope["attention_factor"] = stated
        if (gain := source.number(GAIN, 1.0)) != 1:
            if self.by_layer_type:
                raise source.refuse(GAIN)
            rope["attention_factor"] = yarn_gain(rope, factor) * gain
        return rope

    def write(self, config: Any, sink: Sink) -> None:
        rope, size = config.rope_parameters, head_size(config)
        if self.by_layer_type:
            is_heeded = self.sliding_base is not None or rope[SLIDING]["rope_theta"] == rope[FULL]["rope_theta"]
            write_sliding_base(rope[SLIDING], sink, is_heeded)
            rope = rope[FULL]
        share, kind = rope.get("partial_rotary_factor", 1.0), rope.get("rope_type", "default")
        if share != 1 and not self.partial:
            raise sink.refuse("partial_rotary_factor", share, "RoPE rotates whole heads")
        if kind not in self.kinds:
            raise sink.refuse("rope_type", kind, f"it is one of {', '.join(self.kinds)}")
        sink.put("rope.dimension_count", rotated := int(size * share))
        sink.put("rope.freq_base", float(rope["rope_theta"]))
        if kind == "linear":
            sink.put(_TYPE, kind)
            sink.put(_FACTOR, float(rope["factor"]))
        elif kind == "llama3":
            sink.tensors[DIVISORS] = _llama3_divisors(rope, rope["rope_theta"], rotated // 2)
        elif kind != "default":
            factor = rope.get("factor") or config.max_position_embeddings / rope["original_max_position_embeddings"]
            (self._write_yarn if kind == "yarn" else self._write_longrope)(rope, float(factor), sink)

    def _write_yarn(self, rope: Parameters, factor: float, sink: Sink) -> None:
        sink.put(_TYPE, "yarn")
        sink.put(_FACTOR, factor)
        sink.put(_ORIGINAL, rope["original_max_position_embeddings"])
        for name, default in _BETAS.items():
            beta = float(rope.get(name) or default)
            (sink.put if self.tunable_yarn or beta == default else sink.put_unheeded)(f"rope.scaling.yarn_{name}", beta)
        if (truncates := bool(rope.get("truncate", True))) != self.truncates:
            if not truncates:
                raise sink.refuse("truncate", False, "YaRN rounds its range of frequencies")
            sink.put(_TRUNCATES, True)
        implied = {}
        if self.tunable_yarn and rope.get("mscale") and (multiplier := rope.get("mscale_all_dim")):
            sink.put(LOG_MULTIPLIER, float(multiplier))
            implied = {"mscale": 1.0, "mscale_all_dim": multiplier}
        wanted, given = yarn_gain(rope, factor), yarn_gain(implied, factor)
        if not math.isclose(wanted, given, rel_tol=1e-6):
            if self.by_layer_type:
                raise sink.refuse("attention_factor", wanted, f"it is {given:.6g}")
            sink.put(GAIN, wanted / given)

    def _write_longrope(self, rope: Parameters, factor: float, sink: Sink) -> None:
        original = rope["original_max_position_embeddings"]
        short, long = (torch.tensor(rope[f"{n}_factor"], dtype=torch.float32, device="cpu") for n in ("short", "long"))
        gain = rope.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        if "llama3" in self.kinds and gain == 1 and torch.equal(short, long):
            sink.tensors[DIVISORS] = long
            return
        sink.put(_TYPE, "longrope")
        sink.put(_ORIGINAL, original)
        sink.put(GAIN, float(gain))
        sink.tensors |= {_LONG: long, _SHORT: short}


def read_proportional(source: Source, size: int, sliding_size: int) -> Parameters:
    """Global layers rotate only their fastest pairs, and the file gives the others a huge divisor."""
    for suffix, own in (("", size), ("_swa", sliding_size)):
        source.expect(f"rope.dimension_count{suffix}", own)
        if own % 2:
            raise source.bad_value(f"attention.key_length{suffix}", "even")
    divisors = source.factors(DIVISORS, size // 2)
    pairs, factor = int((divisors < _UNROTATED / 2).sum()), float(divisors[0])
    if not pairs or not bool((divisors[:pairs] == factor).all()):
        raise source.damaged(f"tensor {DIVISORS} does not hold a proportional RoPE")
    full = {"rope_type": "proportional", "partial_rotary_factor": share_of(2 * pairs, size)}
    full |= {"rope_theta": read_base(source, "rope.freq_base"), **({"factor": factor} if factor != 1 else {})}
    return {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": read_base(source, "rope.freq_base_swa")}}


def write_proportional(ropes: Parameters, size: int, sink: Sink) -> None:
    rope = ropes[FULL]
    is_whole = rope["rope_type"] == "default" and rope.get("partial_rotary_factor", 1) == rope.get("factor", 1) == 1
    if not is_whole and rope["rope_type"] != "proportional":
        raise sink.refuse("rope_type", rope["rope_type"], "global layers have the proportional RoPE")
    divisors = sink.tensors[DIVISORS] = torch.full((size // 2,), _UNROTATED, dtype=torch.float32, device="cpu")
    divisors[: int(rope.get("partial_rotary_factor", 1.0) * size // 2)] = rope.get("factor", 1.0)
    sink.put("rope.dimension_count", size)
    sink.put("rope.freq_base", float(rope["rope_theta"]))
    write_sliding_base(ropes[SLIDING], sink)


def read_base(source: Source, key: str, default: float = 1e4) -> float:
    if (base := source.number(key, default)) <= 1:
        raise source.bad_value(key, "above 1")
    return base


def write_sliding_base(rope: Parameters, sink: Sink, is_heeded: bool = True) -> None:
    if rope.get("rope_type", "default") != "default" or rope.get("partial_rotary_factor", 1) != 1:
        raise sink.refuse(f"rope_parameters[{SLIDING!r}]", rope, "layers with windows have the default RoPE")
    (sink.put if is_heeded else sink.put_unheeded)("rope.freq_base_swa", float(rope["rope_theta"]))


def share_of(part: int, whole: int) -> float:
    """Returns the share from which transformers, which rounds down, gets `part` again."""
    share = part / whole
    return share if int(whole * share) == part else math.nextafter(share, 1)


def yarn_gain(rope: Parameters, factor: float) -> float:
    """Returns the factor by which YaRN multiplies queries and keys."""
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    own, common = rope.get("mscale"), rope.get("mscale_all_dim")
    step = 0.1 * math.log(max(factor, 1))
    return (1 + step * own) / (1 + step * common) if own and common else 1 + step


def _llama3_divisors(rope: Parameters, base: float, pairs: int) -> torch.Tensor:
    low, high, original = (rope[name] for name in _LLAMA3)
    frequencies = 1 / base ** (torch.arange(pairs, dtype=torch.float32, device="cpu") / pairs)
    turns = original / (2 * math.pi / frequencies)  # within the original context
    blend = (turns - low) / (high - low)
    between = 1 / ((1 - blend) / rope["factor"] + blend)
    return torch.where(turns > high, 1.0, torch.where(turns <= low, float(rope["factor"]), between))


def _from_divisors(divisors: torch.Tensor, base: float, context: int) -> Parameters:
    """Llama 3's rule, if it gives these divisors. LongRoPE with one set of factors holds any others exactly."""
    if bool((divisors == 1).all()):
        return {"rope_type": "default"}
    rope = {"rope_type": "llama3", "factor": float(divisors.max()), **_LLAMA3}
    is_extended = context > _LLAMA3["original_max_position_embeddings"]
    if is_extended and torch.allclose(_llama3_divisors(rope, base, len(divisors)), divisors, rtol=1e-5, atol=0):
        return rope
    return _longrope(divisors, divisors, 1.0, context, context)


def _longrope(short: torch.Tensor, long: torch.Tensor, gain: float, original: int, context: int) -> Parameters:
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "attention_factor": gain,
        "factor": max(context / original, 1.0),
        "original_max_position_embeddings": original,
    }
