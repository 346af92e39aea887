"""Nothing that we import or set up, however late, draws from the script's generators."""

from support import copy_program, cudasafe, run


def test_a_script_draws_the_same_numbers(tmp_path):
    copy_program("draws_throughout", tmp_path)
    alone = run("train.py", "alone", cold=True)
    under = cudasafe("run", "train.py", "watched", cold=True)
    assert (under.returncode, "cudasafe:" in under.stderr) == (0, False), under.stderr
    assert len(alone.stdout.splitlines()) == 4
    assert under.stdout == alone.stdout
