"""`ExqConfig`, the options that `from_pretrained` takes."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_exq import patching
from hf_exq.corpus.documents import calibration_documents
from hf_exq.quantize.rounding import check_options

METHOD = "exq"


@register_quantization_config(METHOD)
class ExqConfig(QuantizationConfigMixin):
    """Load a model on hf-exq's kernels. A quantized checkpoint is read as it is; a dense one is quantized as it loads.

    Args:
        bits: 4 or 8.
        group_size: The inputs that share a scale, or -1 for all of them. By default 128, or 64 or 32 if only
            that divides every layer's width.
        modules_to_not_convert: Modules to leave dense, with everything in them: full names, their endings, or
            regular expressions. The output head, routers and vision towers stay dense without being listed.
        calibration: How a dense checkpoint is quantized. "thorough" calibrates on up to 131,072 tokens that the model
            writes, and "quick" on 960. "self" is thorough on a GPU that has the memory, and otherwise quick. None
            rounds to nearest. A sequence of texts or chats, such as a column of a dataset, is best on its own kind.
        fast_decode: Whether `generate` and other inference may run on the engine. It is not saved with the model.
        quantize_head: True or 8 to quantize a dense output head to 8 bits, or 4 for 4 bits.
        symmetric: False gives each group a zero point, which is a little more accurate. By default there are none.
        codes: "nf4" gives the weights that bitsandbytes would, with no calibration, for adapters trained on those.
        speculate: Whether `generate` may check several draft tokens in a step. It is not saved with the model.
    """

    def __init__(
        self,
        bits: int = 4,
        group_size: int | None = None,
        modules_to_not_convert: list[str] | None = None,
        calibration: str | Sequence[Any] | None = "self",
        fast_decode: bool = True,
        *,
        quantize_head: bool | int = False,
        symmetric: bool | None = None,
        codes: str = "int",
        speculate: bool = True,
    ) -> None:
        patching.require("loading")
        check_options(bits, group_size)
        names = [] if modules_to_not_convert is None else modules_to_not_convert
        if not isinstance(names, list | tuple | set) or not all(isinstance(name, str) and name for name in names):
            raise ValueError(f"modules_to_not_convert must be a list of module names, not {names!r}.")
        for name in names:
            try:
                re.compile(name)
            except re.error as error:
                raise ValueError(f"modules_to_not_convert: {name!r} is not a regular expression ({error}).") from None
        if calibration is not None and not (
            isinstance(calibration, str) and calibration in ("self", "quick", "thorough")
        ):
            calibration = calibration_documents(calibration)
        if not (type(quantize_head) is bool or (type(quantize_head) is int and quantize_head in (4, 8))):
            raise ValueError(f"quantize_head must be True, False, 4 or 8, not {quantize_head!r}.")
        for option, flag in (("fast_decode", fast_decode), ("symmetric", symmetric), ("speculate", speculate)):
            if not isinstance(flag, bool) and (option, flag) != ("symmetric", None):
                raise ValueError(f"{option} must be True or False, not {flag!r}.")
        if codes not in ("int", "nf4"):
            raise ValueError(f'codes must be "int" or "nf4", not {codes!r}.')
        if codes == "nf4" and (bits != 4 or group_size not in (None, 64) or symmetric or isinstance(calibration, list)):
            raise ValueError('codes="nf4" fixes the weights. Leave out bits, group_size, symmetric and calibration.')
        self.quant_method = METHOD
        self.bits = bits
        self.group_size = group_size
        self.modules_to_not_convert = list(names) or None
        self.calibration = None if codes == "nf4" else calibration
        self.fast_decode, self.speculate = fast_decode, speculate
        self.quantize_head = quantize_head
        self.symmetric, self.codes = symmetric, codes
        self._saved_as: dict[str, Any] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        patching.prepare(*patching.BEFORE_LOADING)  # A process may get its config from a pickle, without `__init__`.
        self.__dict__.update(state)

    @property
    def head_bits(self) -> int:
        """The bit width for the output head, or 0 if it is left as it is."""
        return 8 if self.quantize_head is True else int(self.quantize_head)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(options, return_unused_kwargs, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        """Return what goes into config.json: the options, or after a save the settings of the saved files."""
        keys = ("quant_method", "bits", "group_size", "modules_to_not_convert", "quantize_head", "symmetric", "codes")
        return copy.deepcopy(self._saved_as or {key: getattr(self, key) for key in keys})

    def __eq__(self, other: object) -> bool:  # The base class compares only quant_method.
        return isinstance(other, ExqConfig) and vars(self) == vars(other)
