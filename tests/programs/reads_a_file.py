"""A module that reads classes.txt from the working folder, when it is imported and when it builds a model."""

import pathlib

import support
import torch

pathlib.Path("classes.txt").read_text()


class Model(support.Classifier):
    pass


def build():
    model = Model()
    model.net = torch.nn.Linear(6, int(pathlib.Path("classes.txt").read_text()))
    return model
