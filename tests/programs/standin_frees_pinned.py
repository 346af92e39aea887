"""Free a pinned block that a dead device has used."""

import pytest
import torch

pinned = torch.zeros(2).pin_memory()
pinned.to("cuda", non_blocking=True)
with pytest.raises(torch.AcceleratorError):
    torch.ones(3, 2, device="cuda")[torch.full((1,), 9, device="cuda")].cpu()
del pinned
