"""Describes a GGUF file's packed matrices as layers. formats/gguf/ reads them."""

from hf_exq.formats.module import Headers, PackedModule, TensorInfo
from hf_exq.formats.settings import Settings

FORMAT = "gguf"
SETTINGS = Settings(FORMAT, (4,), (), symmetric=True)  # Each tensor has its own type, so a file declares nothing.


def describe(name: str, info: TensorInfo, in_features: int, out_features: int) -> PackedModule:
    headers = Headers(SETTINGS, name, in_features, out_features, {"weight": info})
    if info.shape != (out_features, in_features):
        raise headers.wrong_shape("weight", [out_features, in_features])
    encoding, bits, group_size = info.gguf.kind
    return PackedModule.of(headers, bits, (group_size,), encoding)
