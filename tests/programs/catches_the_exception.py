"""A script that carries on after its crash."""

import sys

from support import Classifier, loader, trainer

from lightning_cudasafe import CudaSafeCallback

try:
    trainer("cpu", CudaSafeCallback()).fit(Classifier(), loader(bad=[9]))
except IndexError:
    print("carrying on", file=sys.stderr)
