"""A recorder that gives up fails the test, wherever it ran."""

import warnings

import pytest

from lightning_cudasafe import CudaSafeCallback
from support import Classifier, loader, run_script, trainer
from support.rig.forks import in_fork


def fit_with_a_warning():
    trainer("cpu", CudaSafeCallback("/dev/null/bundles")).fit(Classifier(), loader())


def run_with_a_warning(folder):
    run_script(folder, "from support.rig.test_our_warnings import fit_with_a_warning\nfit_with_a_warning()")


def test_an_unexpected_warning_fails_the_test(tmp_path):
    for warns in (fit_with_a_warning, lambda: run_with_a_warning(tmp_path)):
        with pytest.raises(pytest.fail.Exception, match=r"did not expect this warning:\s.*cannot be written to"):
            in_fork(warns)


def test_a_scripts_warning_is_expected_as_any_other_is(tmp_path):
    with pytest.warns(UserWarning, match="cannot be written to"):
        run_with_a_warning(tmp_path)


def test_expecting_one_warning_lets_no_other_through():
    def expects_another():
        with pytest.warns(UserWarning, match="another"):
            fit_with_a_warning()
            warnings.warn("another", stacklevel=1)

    with pytest.raises(pytest.fail.Exception, match="did not expect this warning"):
        in_fork(expects_another)


@pytest.mark.filterwarnings("ignore:cudasafe.*cannot be written to")
def test_a_filter_expects_it_too():
    fit_with_a_warning()
