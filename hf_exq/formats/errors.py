"""The errors for a checkpoint that is damaged or in an unsupported format, or that a format cannot hold."""

REQUANTIZE = (
    "Use a GPTQ, AWQ (GEMM), AutoRound, compressed-tensors (W4A16), NF4, NVFP4 or FP8 release of this model, "
    "or load its unquantized weights with ExqConfig(), which quantizes them"
)


class CheckpointError(ValueError):
    """A checkpoint is damaged, ambiguous, or in a format that is not read."""


class ShapeError(CheckpointError):
    """A tensor does not have the shape that the model's config implies."""


class DoesNotFit(ValueError):
    """A format, or its reader, cannot hold some layer without loss."""


def bad_tensor(file: object, key: str, problem: str, kind: type[CheckpointError] = CheckpointError) -> CheckpointError:
    remedy = "The checkpoint is damaged or does not belong with its config.json: download or export it again"
    return kind(f"{file}: tensor {key} {problem}. {remedy}.")


def unsupported(source: str, what: str, remedy: str = REQUANTIZE) -> CheckpointError:
    return CheckpointError(f"{source}: hf-exq does not read {what}. {remedy}.")
