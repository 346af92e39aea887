"""A bad label late in a run with pinned batches, workers and many snapshots."""

from support import Classifier, loader, trainer

from lightning_cudasafe import CudaSafeCallback

data = loader(4000, bad=[3001], pin_memory=True, num_workers=2)
trainer("gpu", CudaSafeCallback(anchor_every=5)).fit(Classifier(), data)
