"""Under CUDA_LAUNCH_BLOCKING=1, a bad index raises with no synchronisation."""

import pytest
import torch

with pytest.raises(torch.AcceleratorError):
    torch.ones(3, 2, device="cuda")[torch.full((1,), 9, device="cuda")]
