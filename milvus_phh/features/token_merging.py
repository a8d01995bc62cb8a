"""Token merging (Bolya et al. 2023): speeds up a vision transformer by averaging similar patch tokens."""

from functools import partial
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

DINOV2_IMAGE_SIZE = 154
"""Gives 121 patches, where DINOv2's processor gives 256. docs/quality.md reports what this and merging cost."""
DINOV2_KEEP_RATIOS = {4: 0.83, 7: 0.88, 10: 0.87}
"""Maps a depth, in twelfths of the layer count, to the fraction of the remaining patches kept before that layer."""
SIGLIP_REMAINING_RATIOS = (1, 0.9, 0.78, 0.66, 0.55, 0.46, 0.39, 0.33, 0.28, 0.24, 0.21, 0.19)
"""For each twelfth of the layers, the token count as a fraction of the original patch count."""


def merge_tokens(model: Any) -> None:
    """Modify a DINOv2 or SigLIP `model` in place, so that its forward pass merges tokens."""
    if model.config.model_type == "dinov2":
        _register_dinov2_hooks(model)
    else:
        model.vision_model.forward = partial(_run_siglip_forward, model.vision_model)


def _run_siglip_forward(tower: Any, pixel_values: Any, **_: Any) -> Any:
    """Run SigLIP's vision tower with token merging.

    A merged token receives attention in proportion to its patch count. The least attended tokens are merged first.
    """
    tokens, layers = tower.embeddings(pixel_values), tower.encoder.layers
    token_sizes, patch_count = torch.ones_like(tokens[..., 0]), tokens.shape[1]
    for depth, layer in enumerate(layers):
        attention, normalized = layer.self_attn, layer.layer_norm1(tokens)
        queries, keys, values = (
            projection(normalized).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        weights = ((queries * attention.scale) @ keys.mT).add_(token_sizes.log()[:, None, None]).softmax(-1)
        tokens = tokens + attention.out_proj((weights @ values).transpose(1, 2).flatten(2))
        if merge_count := tokens.shape[1] - round(patch_count * SIGLIP_REMAINING_RATIOS[12 * depth // len(layers)]):
            tokens, token_sizes = _merge_by_ward_cost(
                tokens, token_sizes, keys.mean(1), weights.mean((1, 2)).sqrt(), merge_count
            )
        tokens = tokens + layer.mlp(layer.layer_norm2(tokens))
    tokens, head = tower.post_layernorm(tokens), tower.head
    pooled = head.attention(head.probe.expand(len(tokens), -1, -1), tokens, tokens, key_padding_mask=token_sizes.log())[
        0
    ]
    return BaseModelOutputWithPooling(pooler_output=(pooled + head.mlp(head.layernorm(pooled)))[:, 0])


def _merge_by_ward_cost(tokens: Any, token_sizes: Any, keys: Any, importance: Any, merge_count: int) -> tuple[Any, Any]:
    """Merge `merge_count` even-indexed tokens, each into the odd-indexed token with the lowest Ward linkage cost.

    Args:
        tokens: (batch, tokens, channels).
        token_sizes: (batch, tokens), the number of patches that each token represents.
        keys: (batch, tokens, key channels), whose cosines measure similarity.
        importance: (batch, tokens), the weights in Ward's criterion.
        merge_count: The number of tokens to remove.

    Returns:
        The remaining tokens and their sizes.
    """
    keys, even_weights, odd_weights = _l2_normalize(keys), importance[:, ::2, None], importance[:, None, 1::2]
    pair_costs = (1 - keys[:, ::2] @ keys[:, 1::2].mT) * even_weights * odd_weights / (even_weights + odd_weights)
    costs, match_indices = pair_costs.min(-1, keepdim=True)
    # The extra last channel accumulates the sizes.
    sums = torch.cat([tokens, torch.ones_like(tokens[..., :1])], dim=2) * token_sizes[..., None]
    sums = _merge_pairs(
        sums[:, ::2], sums[:, 1::2], costs.argsort(dim=1, stable=True), match_indices, merge_count, "sum"
    )
    return sums[..., :-1] / sums[..., -1:], sums[..., -1]


def _register_dinov2_hooks(model: Any) -> None:
    layers = model.encoder.layer
    for depth_twelfths, keep_ratio in DINOV2_KEEP_RATIOS.items():
        layers[len(layers) * depth_twelfths // 12].register_forward_pre_hook(partial(_merge_by_similarity, keep_ratio))
    # Only the class token is output, so the last MLP runs on it alone. Its update is broadcast to the unused tokens.
    layers[-1].mlp.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, :1],))


def _merge_by_similarity(keep_ratio: float, _: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Pair each even-indexed patch with the most similar odd-indexed patch, and merge the most similar pairs.

    This is a forward pre-hook. Token 0 is the class token, which is never merged.
    """
    tokens = inputs[0]
    even_tokens, odd_tokens = tokens[:, 1::2], tokens[:, 2::2]
    merge_count = round((1 - keep_ratio) * (tokens.shape[1] - 1))
    similarities, match_indices = (_l2_normalize(even_tokens) @ _l2_normalize(odd_tokens).mT).max(dim=-1, keepdim=True)
    merge_order = similarities.argsort(dim=1, descending=True, stable=True)
    patch_tokens = _merge_pairs(even_tokens, odd_tokens, merge_order, match_indices, merge_count, "mean")
    return torch.cat([tokens[:, :1], patch_tokens], dim=1), *inputs[1:]


def _merge_pairs(
    even_tokens: Any, odd_tokens: Any, merge_order: Any, match_indices: Any, merge_count: int, reduction: str
) -> Any:
    """Reduce the first `merge_count` even tokens in `merge_order` into the odd tokens at their `match_indices`.

    Return the unmerged even tokens, followed by the odd tokens. `reduction` is "sum" or "mean".
    """
    merged_indices, unmerged_indices = merge_order[:, :merge_count], merge_order[:, merge_count:]
    target_indices = match_indices.take_along_dim(merged_indices, dim=1)
    source_tokens = even_tokens.take_along_dim(merged_indices, dim=1)
    if odd_tokens.is_cpu:
        odd_tokens = odd_tokens.scatter_reduce(
            1, target_indices.expand(-1, -1, odd_tokens.shape[2]), source_tokens, reduction
        )
    else:
        odd_tokens = _scatter_reduce_deterministically(odd_tokens, target_indices, source_tokens, reduction)
    return torch.cat([even_tokens.take_along_dim(unmerged_indices, dim=1), odd_tokens], dim=1)


def _scatter_reduce_deterministically(tokens: Any, target_indices: Any, source_tokens: Any, reduction: str) -> Any:
    """Compute `scatter_reduce` as a matrix product, because on a GPU its order of addition is nondeterministic."""
    assignment = (target_indices == torch.arange(tokens.shape[1], device=tokens.device)).to(tokens.dtype).mT
    sums = tokens + assignment @ source_tokens
    return sums / (1 + assignment.sum(2, keepdim=True)) if reduction == "mean" else sums


def _l2_normalize(vectors: Any) -> Any:
    return torch.nn.functional.normalize(vectors, dim=-1)
