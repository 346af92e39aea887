"""A crash under a callback that the script set up itself."""

from support import Classifier, loader, trainer

from lightning_cudasafe import CudaSafeCallback

trainer("cpu", CudaSafeCallback("mine", diagnose=False)).fit(Classifier(), loader(bad=[9]))
