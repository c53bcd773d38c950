"""What the machine can do."""

from typing import Any

import torch


def has_native_bfloat16(accelerator: Any = "auto") -> bool:
    """Tell whether bfloat16 will be faster than float32 on the device that the Trainer will choose."""
    if accelerator != "cpu" and torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    on_cpu = accelerator == "cpu" or (accelerator == "auto" and not torch.backends.mps.is_available())
    return on_cpu and torch.cpu._is_avx512_bf16_supported()
