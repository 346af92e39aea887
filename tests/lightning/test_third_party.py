"""Models that we did not write, unmodified, each with one bad value planted in its data."""

import numpy as np
import pytest
import torch
from support import QUIET, crash

from lightning_cudasafe import CudaSafeCallback, replay

unified = pytest.importorskip("lightning.pytorch")


def found(bundle):
    report = replay(bundle)
    assert report.verdict == "reproduced", report.explanation
    assert report.culprit is not None, report.explanation
    return report.op, report.value, report.culprit.dataset_indices, report.culprit.confirmed


def test_chemprop_with_a_class_past_the_last(tmp_path):
    chemprop = pytest.importorskip("chemprop")
    points = [
        chemprop.data.MoleculeDatapoint.from_smi("C" * (1 + i % 7) + "ON"[i % 2], np.array([3.0 if i == 21 else i % 3]))
        for i in range(32)
    ]
    data = chemprop.data.build_dataloader(chemprop.data.MoleculeDataset(points), batch_size=4, shuffle=False)
    head = chemprop.nn.MulticlassClassificationFFN(n_classes=3, input_dim=16, hidden_dim=16)
    model = chemprop.models.MPNN(chemprop.nn.BondMessagePassing(d_h=16), chemprop.nn.MeanAggregation(), head)
    assert found(crash(tmp_path, "cpu", model, data, lightning=unified)) == ("nll_loss", 3, [21], True)


def test_pytorch_forecasting_with_a_class_past_the_last(tmp_path):
    forecasting, pandas = pytest.importorskip("pytorch_forecasting"), pytest.importorskip("pandas")
    rows = [
        {"series": str(s), "time": t, "state": "abc"[(s + t) % 3], "x": float(s * t)}
        for s in range(32)
        for t in range(6)
    ]
    dataset = forecasting.TimeSeriesDataSet(
        pandas.DataFrame(rows),
        time_idx="time",
        target="state",
        group_ids=["series"],
        max_encoder_length=4,
        max_prediction_length=2,
        time_varying_known_reals=["x"],
    )
    dataset.data["target"][0][21 * 6 + 5] = 3  # each series is one window
    loss = forecasting.metrics.CrossEntropy()
    model = forecasting.TemporalFusionTransformer.from_dataset(dataset, hidden_size=8, output_size=3, loss=loss)
    data = dataset.to_dataloader(train=False, batch_size=4)
    assert found(crash(tmp_path, "cpu", model, data, lightning=unified)) == ("nll_loss", 3, [21], True)


def test_darts_with_a_category_past_its_table(tmp_path):
    darts, models, pandas = (pytest.importorskip(name) for name in ("darts", "darts.models", "pandas"))
    shops = [pandas.DataFrame({"shop": [np.float32(3 if s == 21 else s % 3)]}) for s in range(32)]
    series = [darts.TimeSeries.from_values(torch.rand(6).numpy(), static_covariates=shop) for shop in shops]
    model = models.TFTModel(
        4,
        2,
        hidden_size=8,
        add_relative_index=True,
        categorical_embedding_sizes={"shop": (3, 2)},
        batch_size=4,
        n_epochs=1,
        random_state=0,
        pl_trainer_kwargs=QUIET | {"accelerator": "cpu", "callbacks": [CudaSafeCallback("bundles", diagnose=False)]},
    )
    with pytest.raises(IndexError):
        model.fit(series)
    assert found(*tmp_path.glob("bundles/*")) == ("embedding", 3, [21], True)
