"""A bad label on the GPU, with pinned batches and a progress bar."""

from support import Classifier, loader, trainer

from lightning_cudasafe import CudaSafeCallback

run = trainer("gpu", CudaSafeCallback(anchor_every=2), enable_progress_bar=True)
run.fit(Classifier(), loader(400, bad=[163], pin_memory=True))
