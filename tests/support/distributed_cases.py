"""The dataset indices in batch 5 of each of two ranks, and the one of them that may be bad."""

from torch.utils.data import DistributedSampler

# Lightning shuffles the data as it deals it out.
DEALT = [list(DistributedSampler(range(64), 2, rank, seed=0))[20:24] for rank in (0, 1)]
BAD = [indices[1] for indices in DEALT]
