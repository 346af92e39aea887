"""The module `my_model` of two_faults_train.py. A large x kills a custom kernel, and a y of 2 fails in one_hot."""

import standin
import torch
from support import Computes


class Batch(dict):
    pass


class Model(Computes):
    pass


def step(self, batch):
    if batch["x"].is_cuda and batch["x"].max() > 100:
        standin.launch_fatal_kernel()
    return torch.nn.functional.one_hot(batch["y"], 2) * batch["x"]
