"""Targets for a model with an encoder and a decoder, where a batch has none."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from packmul._calibration.batches import Batch

_ANSWER_TOKENS = 128


def answered(batch: Batch, model: Any, writer: Callable[[], Any]) -> Batch:
    """`writer` gives a model that can generate them."""
    targets = {"labels", "decoder_input_ids", "decoder_inputs_embeds"}
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if not (has_decoder and model.can_generate()) or targets & set(batch.kwargs) or batch.args[1:]:
        return batch
    writing = writer()

    def placed(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(writing.device, writing.dtype if value.is_floating_point() else None)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about settings that are not the caller's
        ids = writing.generate(
            *map(placed, batch.args),
            **{key: placed(value) for key, value in batch.kwargs.items()},
            max_length=min(_ANSWER_TOKENS, _decoder_room(writing.config)),
            do_sample=False,
            num_beams=1,
            return_dict_in_generate=True,
        )["sequences"].cpu()
    mask = torch.ones_like(ids)
    if (pad := writing.generation_config.pad_token_id) is not None:
        mask[:, 1:] = ids[:, 1:] != pad
    return replace(
        batch, kwargs={**batch.kwargs, "decoder_input_ids": ids, "decoder_attention_mask": mask}
    )


def _decoder_room(config: Any) -> int:
    keys = ("max_target_positions", "max_position_embeddings")
    limit = next((getattr(config, key) for key in keys if getattr(config, key, None)), 1 << 30)
    return max(limit // 2, 2)
