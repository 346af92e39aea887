"""What is withheld from a pickle, and what is not. All secrets here are made up."""

import argparse
import copy
import dataclasses
import io
import json
import linecache
import os
import pickle
import pickletools
import random
import zlib
from collections import OrderedDict, namedtuple
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from lightning_cudasafe._bundle.pickling import take_apart
from lightning_cudasafe._bundle.scrubbing import scrubbed
from lightning_cudasafe._bundle.unpickling import unpickle
from lightning_cudasafe._bundle.upload import upload
from lightning_cudasafe._bundle.withheld import noting_reads
from lightning_cudasafe._record.setup import _job
from lightning_cudasafe._util import secrets
from lightning_cudasafe._util.secrets import is_withheld

SECRET = "made-up-" + "7f3a9c1e"
WORD = "".join(["hun", "ter"])


@pytest.fixture(autouse=True)
def nothing_is_known():
    secrets.start_over()


def saved(value, key="module"):
    return scrubbed(take_apart({key: value}, {}).structure)


def loaded(value, key="module"):
    return unpickle(saved(value, key), str)[key]


def script(source):
    """Its function `f`, which is saved with its code and its text."""
    scope, name = {"__name__": "__main__", "os": os}, f"<script {zlib.crc32(source.encode())}>"
    linecache.cache[name] = 0, None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), scope)
    return scope["f"]


@dataclasses.dataclass(slots=True)
class Config:
    db_password: str


Account = namedtuple("Account", ["user", "password"])


def in_a_closure(password):
    return lambda: password


def as_a_default(value):
    return lambda batch, password=value: password


UNDER_A_NAME = {
    "key": lambda value: {"apiKey": value},
    "namespace": lambda value: argparse.Namespace(hub_token=value),
    "suffix": lambda value: {"auth_header": f"Token {value}"},
    "slots": Config,
    "named_tuple": lambda value: Account("me", value),
    "numbered": lambda value: {"password2": value},
    "short": lambda value: {"pw": value},
    "name_and_value": lambda value: [{"name": "DB_PASSWORD", "value": value}],
    "escaped_signature": lambda value: f"https://store.invalid/a.tar?v=1&amp;sig={value}",
    "nested_signature": lambda value: f"https://proxy.invalid/?u=a.tar%3Fv%3D1%26X-Amz-Signature%3D{value}",
    "omegaconf": lambda value: OmegaConf.create({"db": {"password": value}}),
    "ordered": lambda value: OrderedDict(secret=value),
    "closure": in_a_closure,
    "default": as_a_default,
    "partial": lambda value: partial(print, auth=("me", value)),
    "bytes": lambda value: {"HMAC_SECRET": value.encode()},
    "option": lambda value: ["train.py", "--wandb-key", value, "--fast"],
    "option_with_sign": lambda value: ["train.py", f"--api-key={value}"],
    "override": lambda value: ["train.py", f"+db.password={value}"],
    "command": lambda value: f"python train.py --password {value} --fast",
    "json": lambda value: json.dumps({"client_secret": value}),
    "yaml": lambda value: f"db:\n  password: {value}\n",
    "login": lambda value: f"postgres://me:{value}@db.invalid/runs",
    "signature": lambda value: f"https://store.invalid/a.tar?v=1&X-Amz-Signature={value}",
    "login_with_both_signs": lambda value: f"postgres://me:a/b@{value}@db/runs",
    "login_with_a_slash_later": lambda value: f"postgres://me:a@b/{value}@db.invalid/runs",
    "login_like_a_port": lambda value: f"postgres://me:12/{value}@db.invalid/runs",
    "login_by_email": lambda value: f"smtp://me@mail.invalid:{value}@mail.invalid",
    "curl": lambda value: f"curl -s -H 'Accept: */*' -u me:{value} https://store.invalid",
    "curl_quoted": lambda value: f"curl https://store.invalid --user 'me:{value}'",
    "curl_words": lambda value: ["curl", "-u", f"me:{value}", "https://store.invalid"],
    "curl_in_source": lambda value: script(f"FETCH = ['curl', '-u', 'me:{value}']\ndef f(): pass\n"),
    "mysql": lambda value: f"mysqldump -u me -p{value} runs",
    "mysql_words": lambda value: ("/usr/bin/mysql", f"-p{value}"),
    "sshpass": lambda value: f"sshpass -p '{value} x' ssh host.invalid",
    "xml": lambda value: f"<server><user>me</user><password>{value}</password></server>",
    "xml_attribute": lambda value: f'<add key="ApiKey" value="{value}"/>',
    "xml_property": lambda value: f"<name>fs.db.password</name>\n<value>{value}</value>",
    "xml_in_source": lambda value: script(f"SETTINGS = '<password>{value}</password>'\ndef f(): pass\n"),
    "netrc": lambda value: f"machine store.invalid\n  login me\n  password {value}\n",
    "netrc_reversed": lambda value: f"machine store.invalid password {value} login me",
    "netrc_in_source": lambda value: script(f"N = 'machine a\\nlogin me\\npassword {value}\\n'\ndef f(): pass\n"),
    "ini": lambda value: f"[default]\naws_secret_access_key = {value}\n",
    "ini_in_source": lambda value: script(f"INI = '[db]\\npassword = {value}\\n'\ndef f(): pass\n"),
    "group": lambda value: {"tokens": {"hub": value}},
    "group_in_omegaconf": lambda value: OmegaConf.create({"keys": {"wandb": value}}),
    "group_in_json": lambda value: json.dumps({"tokens": {"pad": "<pad>", "hub": value}}),
    "group_in_source": lambda value: script(f"TOKENS = {{'hub': '{value}'}}\ndef f(): pass\n"),
    "inner_pickle": lambda value: pickle.dumps({("", "password"): value}),
    "literal": lambda value: script(f"def f():\n    return print(password='{value}')\n"),
    "unused_literal": lambda value: script(f"API_KEY: str = '{value}'\ndef f(): pass\n"),
    "fallback": lambda value: script(f"def f():\n    return os.getenv('DB_PASS', '{value}')\n"),
    "parser": lambda value: script(f"def f(p):\n    p.add_argument('--api-key', type=str, default='{value}')\n"),
}


@pytest.mark.parametrize("value", [SECRET, WORD])
@pytest.mark.parametrize("place", UNDER_A_NAME)
def test_a_value_under_a_telling_name_is_withheld(place, value):
    held = UNDER_A_NAME[place](value)
    assert value.encode() in take_apart(held, {}).structure
    assert value.encode() not in saved(held)
    assert type(loaded(held)) is type(held)


ELSEWHERE = {
    "header": f"Token {SECRET}",
    "path": Path("/mnt", SECRET, "data"),
    "key": {SECRET: 1},
    "bytes": b"\xff" + SECRET.encode(),
    "array": np.array(["a", f"x/{SECRET}"]),
    "array_of_bytes": np.array([SECRET.encode()]),
    "scalar": np.str_(SECRET),
    "constant": script(f"def f(x):\n    return x in {{'{SECRET}', 'b'}}\n"),
}


@pytest.mark.parametrize("place", ELSEWHERE)
@pytest.mark.parametrize("source", ["attribute", "environment"])
def test_a_known_value_is_withheld_wherever_it_turns_up(place, source, monkeypatch):
    held = {"other": ELSEWHERE[place]}
    if source == "attribute":
        held["service_token"] = SECRET
    else:
        monkeypatch.setenv("SERVICE_TOKEN", SECRET)
        secrets.start_over()
    data = saved(held)
    assert SECRET.encode() not in data and SECRET.encode("utf-32-le") not in data
    assert type(loaded(held)["other"]) is type(held["other"])


@pytest.mark.parametrize(
    ("before", "secret", "after"),
    [
        ("Bearer ", SECRET, ""),
        ("use ", "hf_" + "aB" * 17, " here"),
        ("https://hooks.slack.com/services/", "T0/B0/madeup", ""),
        ("https://", "me:p/w@rd".replace("@", "%40"), "@store.invalid:80/1.png"),
        ("https://", "me:p@ss", "@store.invalid/1.png"),
        ("https://", "me:p/w@rd", "@store.invalid/1@2x.png"),
        ("https://store.invalid/1.png?sv=2&sig=", "a%2Fb", "&se=3"),
        ("-----BEGIN PRIVATE KEY-----\n", "bWFkZS11cA\nbWFkZS11cB", "\n-----END PRIVATE KEY-----"),
    ],
)
def test_a_telling_shape_is_withheld_even_from_a_batch_and_the_rest_is_kept(before, secret, after):
    text = loaded([before + secret + after], "batch")[0]
    assert is_withheld(text) and secret not in text
    assert text.startswith(before) and text.endswith(after)


def test_what_is_only_named_like_a_secret_is_kept():
    settings = {
        "LABEL_KEY": "fine",
        "task_key": "b",
        "pad_token": "<pad>",
        "eos_token": "<|endoftext|>",
        "token": "[MASK]",
        "sort_key": "length",
        "key": "image",
        "cache_key": "9f86d081884c7d65",
        "state_dict_key": "encoder.layer.0.weight",
        "best_key": "val/resnet50_top1",
        "y_key": "label2idx",
        "forward_pass": "fast",
        "password_file": "vault.txt",
        "credentials": "keys/account.json",
        "api_key": "${oc.env:API_KEY}",
        "hub_token": None,
        "tokenizer": "bert-base-uncased",
        "columns": ("password", "username"),
        "special_tokens": {"bot": "assistant", "extra": "extra_0f3a9c1e"},
        "tokens": {"bot": "<|bot|>", "pad": "padding0", "dog": "golden_retriever_puppy"},
        "keys": {"label": "fine", "first": "encoder.layer.0.weight"},
        "sample_keys": ["9f86d081884c7d65"],
        "vocabulary": {"tokens": [f"x{number}f3a9c1e" for number in range(50)]},
        "commands": [
            "mysql -u me -p runs",
            "mkdir -pv out",
            "curl -u me:$PASSWORD a",
            "docker run -u 10:10 -p 80:80 a",
        ],
        "markup": "<key>image</key><token>word</token>",
        "prose": "The default password is set by machine learning password rules",
        "template": "export PATH=/made/up HOME=/made/up PWD=$HOME",
        "image": "http://store:9000/a@2x.png",
        "remote": "ssh://git@host.invalid:22/a@b?version=3",
    }
    assert loaded(settings) == settings


def test_records_keep_their_prose_and_their_keys():
    batch = {"text": ["set password=swordfish", "Bearer bonds"], "key": ["9f86d081884c7d65"], "token": ["covid-19"]}
    assert loaded(batch, "batch") == batch


@pytest.mark.parametrize("word", ["train", "coarse", "layer1"])
def test_a_secret_that_is_an_ordinary_word_garbles_nothing_else(word):
    others = {"mode": word, word: 1, f"{word}_loss": f"{word}0", "folder": f"data/{word}ing"}
    back = loaded({"PASSWORD": word} | others)
    assert is_withheld(back.pop("PASSWORD"))
    assert back == others


@pytest.mark.parametrize("make", [dict, lambda environment: environment])
def test_a_copy_of_the_environment_keeps_only_numbers(make, monkeypatch):
    monkeypatch.setenv("CUSTOMER", "Made Up Ltd")
    monkeypatch.setenv("WORKERS", "4")
    assert b"Made Up Ltd" not in saved(make(os.environ))
    assert loaded(make(os.environ))["WORKERS"] == "4"


@pytest.mark.parametrize(
    "write",
    [
        str,
        json.dumps,
        lambda variables: json.dumps(json.dumps(variables, indent=1)),
        lambda variables: str(sorted(variables.items())),
        lambda variables: "".join(f"{name}: {value}\n" for name, value in variables.items()),
        lambda variables: "".join(f"{name}={value}\0" for name, value in variables.items()).encode(),
    ],
)
def test_a_copy_of_the_environment_as_text_is_withheld(write, monkeypatch):
    monkeypatch.setenv("CUSTOMER", "Made Up Ltd")
    text = write(dict(os.environ) | {"SINCE_REMOVED": "Made Up Inc"})
    assert b"Made Up" not in saved(text)
    assert type(loaded(text)) is type(text)


def test_any_structure_loads_as_it_was_but_for_the_secret():
    draw = random.Random(0)

    def build(depth, secret):
        if not depth:
            return draw.choice([secret, "text", b"\x80\x05.", 7, 300, 2**40, 0.5, None, "x" * 70_000, [*range(1500)]])
        parts = [build(depth - 1, secret) for _ in range(draw.randrange(5))]
        return draw.choice([parts, tuple(parts), dict(enumerate(parts)), [parts, parts]])

    for seed in range(30):
        both = []
        for secret in (SECRET, "<withheld:token>"):
            draw.seed(seed)
            both.append({"token": secret, "rest": build(3, secret)})
        assert loaded(both[0]) == both[1]
        assert list(pickletools.genops(saved(both[0])))[-1][0].name == "STOP"


@pytest.mark.parametrize(
    "read", [len, str, hash, "{}".format, lambda t: "a" + t, lambda t: t == "a", lambda t: t.encode(), lambda t: t[:2]]
)
def test_a_trial_notes_a_read_and_nothing_less(read):
    with noting_reads() as reads:
        held = loaded(OmegaConf.create({"api_key": SECRET, "rate": 1})), loaded({"api_key": SECRET})
        assert held[0].rate and held[1]["api_key"] and copy.deepcopy(held[1]).keys() == {"api_key"}
        assert not reads.names()
        read(held[1]["api_key"])
    assert reads.names() == {"api_key"}


def test_a_trial_notes_a_read_of_a_literal_and_of_the_environment(monkeypatch):
    monkeypatch.setenv("SALT", "<withheld:SALT>")
    with noting_reads() as reads:
        loaded(script(f"def f():\n    password = '{WORD}'\n    return len(password), len(os.environ['SALT'])\n"))()
    assert reads.names() == {"password", "SALT"}


def test_outside_a_trial_a_placeholder_is_a_plain_string():
    torch.save(loaded({"api_key": SECRET}), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == {"api_key": "<withheld:api_key>"}


def test_a_message_about_an_upload_lacks_the_login(tmp_path):
    message = upload(tmp_path, f"memory://me:{SECRET}@bucket")
    assert SECRET not in message and "@bucket" in message


def test_machines_that_have_restarted_unequally_often_are_one_job(monkeypatch):
    jobs = set()
    for count in "01":
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", count)
        jobs.add(_job())
    assert len(jobs) == 1
