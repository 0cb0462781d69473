"""Where a model goes and in which numbers: devices, precision and memory."""

import ctypes
import inspect
import mmap
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from multi_token.errors import MultiTokenError, summary
from multi_token.loading.description import ModelDescription

SKIP_CHECK = "MULTI_TOKEN_SKIP_MEMORY_CHECK"
_MARGIN = 1.1
_WORTH_TRIMMING = 2**23
_LEARNING_BYTES = 12  # A weight's gradient and Adam's two moments.


def choose_device(name: str | torch.device | None = None) -> torch.device:
    name = name or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise MultiTokenError(f"The device {name} cannot be used ({summary(error)}). Try --device cpu.") from error


def half_dtype(device: torch.device) -> torch.dtype:
    """The 16-bit type for a device. bfloat16 cannot overflow, so it is the choice wherever it runs natively."""
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.float16 if device.type == "mps" and not torch.backends.mps.is_macos_or_newer(14, 0) else torch.bfloat16


def cards_beside(device: torch.device) -> list[torch.device]:
    """Those that a model may span if it does not fit on this one. Choosing another than the first rules that out."""
    is_first_card = device.type == "cuda" and not device.index
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())] if is_first_card else []


def free_memory(device: torch.device) -> int:
    """Bytes that this process may still take on the device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdecimal():
        free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


@dataclass(frozen=True)
class Precision:
    bits: int  # Of the linear layers' weights.
    dtype: torch.dtype  # What the model computes in.
    storage: Literal["plain", "bitsandbytes", "kernels", "gguf"] = "plain"
    merge_adapter: bool = False
    trainable: bool = False  # Gradients must pass through the model.
    whole_lm: bool = False  # Every weight learns.
    shards: int = 1  # Processes that will each hold a part. Until then the weights stay as they were published.
    # With "gguf", makes what stands in for the stock LM. It comes from a higher layer.
    convert: Callable[[PreTrainedModel, ModelDescription], PreTrainedModel] | None = None


def default_bits(device: torch.device) -> int:
    return 32 if device.type == "cpu" else 16


def for_inference(
    bits: int | None, device: torch.device, *, merge_adapter: bool = True, packed: bool = False
) -> Precision:
    """`packed` is for a model that only an engine will see, whose float32 weights need not stay readable."""
    bits = bits or default_bits(device)
    if device.type == "cpu" and merge_adapter and (packed or bits < 32):
        return Precision(bits, torch.float32, "kernels", merge_adapter=True)
    if bits < 16:  # Merging into quantised weights would round away what was learned.
        return Precision(bits, torch.float32 if device.type == "cpu" else half_dtype(device), "bitsandbytes")
    return Precision(bits, torch.float32 if bits == 32 else half_dtype(device), merge_adapter=merge_adapter)


def for_training(bits: int | None, half: torch.dtype | None, *, whole_lm: bool) -> Precision:
    """`half` is the 16-bit type that the run computes in, if it has one."""
    if whole_lm and bits in (4, 8):
        raise MultiTokenError("Every weight of this model learns, and quantised weights cannot. Use 32 or 16 bits.")
    if whole_lm or bits == 32:  # Small updates vanish in 16 bits.
        return Precision(32, torch.float32, trainable=True, whole_lm=whole_lm)
    if bits in (4, 8):
        return Precision(bits, half or torch.float32, "bitsandbytes", trainable=True)
    dtype = half or (torch.bfloat16 if bits == 16 else torch.float32)
    return Precision(dtype.itemsize * 8, dtype, trainable=True)


def for_own_loop(bits: int | None, device: torch.device, *, whole_lm: bool) -> Precision:
    return for_training(bits, None if device.type == "cpu" else half_dtype(device), whole_lm=whole_lm)


def for_encoders(bits: int | None, device: torch.device) -> torch.dtype | None:
    return None if bits == 32 or device.type == "cpu" else half_dtype(device)


def for_export(bits: int | None) -> Precision:
    if bits in (4, 8):
        raise MultiTokenError(
            "Merging into quantised weights loses what was learned. Export with --load_bits 32 or 16."
        )
    return Precision(16, torch.bfloat16) if bits == 16 else Precision(32, torch.float32)


def as_published(dtype: torch.dtype | None) -> Precision:
    dtype = dtype or torch.float32
    return Precision(dtype.itemsize * 8, dtype)


def is_published_quantized(config: PreTrainedConfig) -> bool:
    """Formats that transformers widens where it must do not count."""
    return bool(published := _published_quantization(config)) and published.get("quant_method") not in ("mxfp4", "fp8")


def for_base(precision: Precision, config: PreTrainedConfig) -> Precision:
    """A base that was published quantised runs as it is. Merging into it would round away what was learned."""
    if not is_published_quantized(config):
        return precision
    if precision.whole_lm or precision.storage == "gguf":
        raise MultiTokenError(
            f"{config.name_or_path} was published quantised, so its weights can neither learn nor be converted. "
            "Name the unquantised model with --model_name_or_path."
        )
    return Precision(
        _published_bits(_published_quantization(config)), precision.dtype, "bitsandbytes", trainable=precision.trainable
    )


def _published_quantization(config: PreTrainedConfig) -> dict[str, object]:
    published = getattr(config, "quantization_config", None) or {}
    return published if isinstance(published, dict) else published.to_dict()


def release(weight: Tensor) -> None:
    """For a weight that will never be read again. One mapped from a file stays resident until the file's last goes."""
    first = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and weight.is_contiguous() and size > 0:
        libc = ctypes.CDLL(None)
        libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
        if weight.nbytes > _WORTH_TRIMMING and hasattr(libc, "malloc_trim"):  # glibc keeps what has been freed.
            libc.malloc_trim(0)


def is_plain_experts(module: nn.Module) -> bool:
    """Whether it is a mixture's gated experts in transformers' usual form, which our kernels can take."""
    weights = dict(module.named_parameters(recurse=False))
    if weights.keys() != {"gate_up_proj", "down_proj"} or not isinstance(getattr(module, "act_fn", None), nn.Module):
        return False
    count, width, inner = weights["down_proj"].shape
    has_own_gate = any("limit" in name for name in vars(module))
    takes = list(inspect.signature(module.forward).parameters)
    is_usual = takes == ["hidden_states", "top_k_index", "top_k_weights"] and not has_own_gate
    return is_usual and weights["gate_up_proj"].shape == (count, 2 * inner, width)


def needed_bytes(empty: PreTrainedModel, precision: Precision, bits: int) -> float:
    """For a model on the meta device. Below 16 bits only some of the weights are quantized."""
    if published := _published_quantization(empty.config):
        bits = min(bits, _published_bits(published))
    on_kernels = precision.storage == "kernels"
    head, quantized = empty.get_output_embeddings(), 0
    for module in empty.modules():
        is_experts = is_plain_experts(module) if on_kernels else bool(published) and "Experts" in type(module).__name__
        if is_experts or (isinstance(module, nn.Linear) and module is not head):
            quantized += sum(weight.numel() for weight in module.parameters())
    table = empty.get_input_embeddings().weight.numel()
    if on_kernels:
        tables = 2 * table * max(bits, 16) / 8
        others = 4 * max(0, empty.num_parameters() - quantized - 2 * table) + tables
    else:
        bytes_each = bits // 8 if bits >= 16 else precision.dtype.itemsize
        others = (empty.num_parameters() - quantized) * bytes_each
    learning = _LEARNING_BYTES * empty.num_parameters() if precision.whole_lm else 0
    return _MARGIN * (quantized * bits / 8 + others + learning) / precision.shards


def _published_bits(quantization: dict[str, object]) -> int:
    if quantization.get("load_in_4bit") or quantization.get("quant_method") == "mxfp4":
        return 4
    return bits if isinstance(bits := quantization.get("bits"), int) else 8


def place_model(empty: PreTrainedModel, precision: Precision, device: torch.device) -> dict[str, object]:
    """Options for `from_pretrained`: the device, or else every card. Refuses before any weight is downloaded."""
    needed = needed_bytes(empty, precision, precision.bits)
    free = free_memory(device)
    if needed <= free or os.environ.get(SKIP_CHECK):
        return {"device_map": {"": device}}
    cards = {card.index: free_memory(card) for card in cards_beside(device)}
    if not precision.trainable and needed <= sum(cards.values()):
        return {"device_map": "balanced", "max_memory": cards}
    fewer = [bits for bits in (16, 8, 4) if bits < precision.bits and not precision.whole_lm]
    options = " or ".join(f"{bits} bits ({needed_bytes(empty, precision, bits) / 1e9:.1f} GB)" for bits in fewer)
    cure = f"Use --load_bits (--bits in training) for {options}, or" if fewer else "Use"
    raise MultiTokenError(
        f"The model needs about {needed / 1e9:.1f} GB at {precision.bits} bits"
        f"{', with its optimizer' * precision.whole_lm}, and {device} has {free / 1e9:.1f} GB free. "
        f"{cure} {'LoRA, --fsdp, ' * precision.whole_lm}a smaller model or a larger machine. "
        f"{SKIP_CHECK}=1 tries anyway."
    )
