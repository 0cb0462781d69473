"""Whole copies of the weights that FSDP and ZeRO-3 keep in pieces."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def gather_weights(model: nn.Module, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    """Every rank must call this."""
    weights = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        name = name.replace("_checkpoint_wrapped_module.", "").replace("_orig_mod.", "")
        if wanted(name):
            weights[name] = _whole(parameter)
    return weights


@torch.no_grad()
def _whole(parameter: nn.Parameter) -> Tensor:
    if isinstance(parameter, DTensor):
        return parameter.full_tensor().cpu()
    if hasattr(parameter, "ds_id"):
        from deepspeed.zero import GatheredParameters

        with GatheredParameters([parameter]):
            return parameter.detach().to("cpu", copy=True)
    return parameter.detach().cpu()
