"""The README's commands and code are read from it and run, and the manual's links are followed."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest
import pytorch_lightning as pl
import torch
from support import QUIET, TESTS, Classifier, labelled, loader, only_report, run
from support.frameworks import hugging_face_trainer
from support.processes import environment
from support.rig.warm import WITH_STARTUP_CODE

ROOT = TESTS.parent
PACKAGE = ROOT / "lightning_cudasafe"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CHARACTER_WIDTH = 12.2  # in the pictures that rich makes
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--disable-pip-version-check"]

FIXED = """
import torch
from support import Classifier

def build():
    model = Classifier()
    model.criterion = torch.nn.CrossEntropyLoss(ignore_index=4)
    return model
"""


def sections():
    """The README's text under each heading. What comes before the first is under ""."""
    opening, *rest = re.split(r"^## (.*)\n", (ROOT / "README.md").read_text(), flags=re.MULTILINE)
    return {"": opening} | dict(zip(rest[::2], rest[1::2], strict=True))


def blocks(heading, language):
    return [code for kind, code in FENCE.findall(sections()[heading]) if kind == language]


def commands(heading):
    return [shlex.split(line, comments=True) for code in blocks(heading, "sh") for line in code.splitlines()]


def type_in(command, *, typed=""):
    """Run a `cudasafe` command in the working directory, with its only bundle for BUNDLE."""
    program, *arguments = command
    assert program == "cudasafe"
    if "BUNDLE" in arguments:
        (bundle,) = Path("cudasafe").iterdir()
        arguments[arguments.index("BUNDLE")] = str(bundle)
    return subprocess.run(
        [sys.executable, "-m", "lightning_cudasafe", *arguments],
        env=environment(**{WITH_STARTUP_CODE: "1"}),
        input=typed,
        capture_output=True,
        text=True,
        timeout=300,
    )


def key_lines(text):
    """The report's heading, and the first line of each row that does not depend on the device's pace."""
    return re.findall(r"^(?:cudasafe: \w+ out of range|  (?:op|source|input|sample|count|fix) ).*", text, re.MULTILINE)


def text_of_picture():
    (name,) = re.findall(r"!\[.*\]\((.*)\)", sections()[""])
    pieces = ElementTree.parse(ROOT / name).iterfind(".//{*}text[@clip-path]")
    lines = {}
    for piece in pieces:
        column = round(float(piece.get("x")) / CHARACTER_WIDTH)
        lines[piece.get("y")] = lines.get(piece.get("y"), "").ljust(column) + piece.text
    return "\n".join(line.rstrip() for line in lines.values()).replace("\N{NO-BREAK SPACE}", " ")


def python_files(folder):
    return {file.relative_to(folder) for file in folder.rglob("*.py")}


def test_the_readme_has_no_code_that_these_tests_leave_out():
    found = {heading: [kind for kind, _ in FENCE.findall(text)] for heading, text in sections().items()}
    assert {heading: kinds for heading, kinds in found.items() if kinds} == {
        "": ["sh", "sh"],
        "From the report to the fix": ["sh"],
        "Leave it on": ["python", "python", "python", "sh"],
        "Tests": ["sh"],
    }


def test_it_installs_from_a_clone_and_a_git_url_and_the_demo_prints_the_picture(gpu, tmp_path):
    clone = tmp_path / "clone"
    shutil.copytree(PACKAGE, clone / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add the package"]):
        subprocess.run([*git, *arguments], cwd=clone, check=True, capture_output=True)

    from_clone, from_url, _ = commands("")
    for command, folder, site in ((from_clone, clone, tmp_path / "first"), (from_url, tmp_path, tmp_path / "site")):
        words = [word.replace("URL", clone.as_uri()) for word in command]
        installed = run("-m", *words, *OFFLINE, "--target", site, cwd=folder, cold=True)
        assert installed.returncode == 0, installed.stderr
        # An editable install would supply whatever this one lacked, so the demo alone cannot tell.
        assert python_files(site / PACKAGE.name) == python_files(PACKAGE)

    demo = run(site / "bin" / "cudasafe", "demo", cwd=tmp_path, cold=True, PYTHONPATH=str(site))
    assert demo.returncode == 0 and "device-side assert triggered" in demo.stderr
    assert len(key_lines(demo.stderr)) == 7
    assert key_lines(text_of_picture()) == key_lines(demo.stderr), "Run: python docs/make_picture.py"


def test_a_crashing_script_is_followed_to_its_fix(gpu_or_cpu):
    (demo_script,) = PACKAGE.rglob("demo_script.py")
    script = Path(shutil.copy(demo_script, "train.py"))
    *_, first_run = commands("")
    show, debug, scan, skip, recover = commands("From the report to the fix")

    crashed = type_in(first_run)
    assert crashed.returncode == 1 and "dataset index 173" in crashed.stderr
    assert key_lines(type_in(show).stdout) == key_lines(crashed.stderr)
    assert "1 record (train: 173)" in type_in(scan).stdout
    assert type_in(skip).returncode == 0
    assert "('seen', 255)" in type_in(debug, typed="p 'seen', int(mask.max())\ncontinue\n").stdout
    recovered = type_in(recover)
    assert recovered.returncode == 0 and "1 record (train: 173) skipped" in recovered.stderr

    (fix,) = re.findall(r"`(nn\.CrossEntropyLoss\(.*?\))`", sections()["From the report to the fix"])
    script.write_text(script.read_text().replace("nn.CrossEntropyLoss()", fix))
    assert type_in(first_run).returncode == 0


def test_the_callback_leaves_a_bundle_that_serves_each_command():
    code, _, _ = blocks("Leave it on", "python")
    debug, try_fix, checkpoint = commands("Leave it on")
    names = {"Trainer": lambda **given: pl.Trainer(**QUIET, max_epochs=1, **given), "model": Classifier()}
    with pytest.raises(IndexError):
        exec(code, names | {"loader": loader(64, bad=[41])})
    report = only_report(Path())
    assert (report["culprit"]["dataset_indices"], report["culprit"]["confirmed"]) == ([41], True)

    assert "('seen', 4)" in type_in(debug, typed="p 'seen', int(batch[1].max())\nquit\n").stdout
    Path("fixed.py").write_text(FIXED)
    assert "nothing fails with the given model" in type_in(try_fix).stdout
    assert type_in(checkpoint).returncode == 0
    assert "state_dict" in torch.load("resume.ckpt", weights_only=False)


def test_watch_explains_a_plain_loop():
    _, code, _ = blocks("Leave it on", "python")
    model = Classifier().net
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train_step(batch):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    data = loader(64, bad=[41])
    with pytest.raises(IndexError):
        exec(code, {"model": model, "optimizer": optimizer, "loader": data, "train_step": train_step})
    assert only_report(Path())["culprit"]["dataset_indices"] == [41]


def test_watch_explains_a_hugging_face_trainer():
    *_, code = blocks("Leave it on", "python")
    with pytest.raises(IndexError):
        exec(code, {"trainer": hugging_face_trainer("cpu", labelled(64, bad=[41]), labelled(8))})
    (report,) = Path().glob("**/_cudasafe/*/report.json")
    assert "dataset index 41" in type_in(["cudasafe", "show", str(report.parent)]).stdout


def test_the_commands_for_the_tests_name_an_extra_and_options_that_exist():
    install, test = commands("Tests")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert install in [["pip", "install", "-e", f".[{extra}]"] for extra in extras]
    assert run("-m", *test, "--collect-only", cold=True).returncode == pytest.ExitCode.NO_TESTS_COLLECTED


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *TESTS.rglob("*.md")]:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken, "\n".join(broken)
