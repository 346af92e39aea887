"""Hydra puts each start in a new folder, and its path into the configuration."""

import os

import hydra
import pytorch_lightning as pl
from support import trainer
from support.recovery_cases import Model, Records, shuffled


@hydra.main(version_base=None)
def main(config):
    pl.seed_everything(0, verbose=False)
    model = Model(lr=config.lr)
    model.hparams.output_dir = os.getcwd()
    trainer("cpu").fit(model, shuffled(Records(bad=[101])))


if __name__ == "__main__":
    main()
