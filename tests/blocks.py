"""Tiny models with the layers that a GGUF file gives, but without a file."""

from hf_exq.nn.embedding import stand_in, tie_packed
from hf_exq.nn.experts.stack import ExpertStack
from hf_exq.nn.linear import PackedLayer, QuantLinear
from hf_exq.ops.experts.layout import join
from hf_exq.ops.layout import to_kernel
from tests.weights import random_blocks


def in_blocks(model, usual="q4_k", other="q6_k"):
    """Gives a quantized model random blocks and a packed embedding and head. v and up differ from their siblings."""
    device, embedding = model.device, model.get_input_embeddings()
    layers = {name: each for name, each in model.named_modules() if isinstance(each, PackedLayer)}
    for seed, (name, layer) in enumerate(layers.items()):
        kind = other if name.endswith(("v_proj", "up_proj", "up_stack")) else usual
        outputs = layer.weight_count // layer.in_features
        weight = to_kernel(random_blocks(kind, layer.in_features, outputs, seed=seed, device=device))
        layer.set_kernel_weight(join([weight], layer.out_features) if isinstance(layer, ExpertStack) else weight)
    sizes = embedding.embedding_dim, embedding.num_embeddings
    own, head = (to_kernel(random_blocks(other, *sizes, seed=seed, device=device)) for seed in (100, 101))
    model.set_input_embeddings(stand_in(embedding, own))
    model.lm_head = QuantLinear(head, None, embedding.weight.dtype)
    if model.config.tie_word_embeddings:
        tie_packed(model, "lm_head", "model.embed_tokens")
    return model
