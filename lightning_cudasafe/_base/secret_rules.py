"""What a secret is: a value under a telling name, or text of a telling shape. Standard library only."""

import os
import re
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

MARK = "<withheld:"


class Span(NamedTuple):
    """Where a secret stands in a text, and what it is called."""

    start: int
    end: int
    name: str


class Naming(Enum):
    """What a name says about its value."""

    SECRET = "any value is a secret"
    TOKEN = "it may be a tokenizer's"
    KEY = "it may be a dictionary's"
    OTHER = "nothing"


_SERVICES = (
    "api|access|auth|bearer|refresh|secret|private|signing|encryption|license|account|subscription|oauth|"
    "hub|hf|huggingface|wandb|comet|neptune|mlflow|openai|anthropic|aws|azure|github|gitlab|slack|telegram|bot"
)
_SETTINGS = (
    "cache|sort|label|target|task|dict|state|input|output|image|img|text|data|feature|metric|monitor|loss|batch|column|"
    "group|index|primary|partition|sample|record|object|s3|model|run|config|split|public|idempotency|"
    "pad|padding|eos|bos|unk|cls|sep|mask|start|end|stop|special|placeholder|lang|audio|video"
)
_PASSES = "forward|backward|first|second|last|single|multi|one|two|low|high|band|render|eval|train"
_ALWAYS = re.compile(
    r"(password|passwd|passphrase|passcode|apikey|apitoken|secretkey|accesskey|authtoken|accesstoken)(s|_?\d+)?$|"
    rf"(^|_)(secrets?|credentials?|creds|authorization|auth|bearer|cookies?|dsn|webhook(_url)?|({_SERVICES})_(key|token)s?)$|"
    r"_(pat|pass)$|(^|_)pwd?$|access_key_id$"
)
_NEVER = re.compile(
    rf"(^|_)(({_SETTINGS})_(key|token)|({_PASSES})_pass|file|path|dir|name|env|var|type|sock|column|field)$"
)
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+\d*")
_LAST_NAME = re.compile(r"([\w -]+)\W*$")
_LONGEST_NAME = 200
_NO_VALUE = re.compile(r"(?i)none|null|true|false|[01]|\W*|\$\{.*\}|\$[A-Z_]+|\{[\w.]*\}")
_FILE = re.compile(r"[\w./~-]+\.(json|ya?ml|toml|txt|pem|env|cfg|ini|csv|png|jpe?g|wav|tar|pt|ckpt|npy|parquet)")
_READABLE = re.compile(
    r".{0,4}|[a-z]{3,15}2[a-z]{2,15}|[A-Z]{1,15}\d{0,3}|[a-z]{1,15}\d{0,3}|[a-z]{0,15}([A-Z][a-z]{2,15})+\d{0,3}"
)

_PARAMETERS = (
    "sig|signature|x-amz-signature|x-amz-credential|x-amz-security-token|x-goog-signature|x-goog-credential|"
    "awsaccesskeyid|token|access_token|auth_token|private_token|api_?key|api-key|password|pwd|secret|client_secret|hmac"
)
_PREFIXED = (
    r"hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|"
    r"xox[abeprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|wandb_v1_\w{30,}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,}"
)
_IN_URL = r"""[^\s"'<>&#\\\0]"""
# Each has the text that a match must contain, which is far quicker to look for, then a pattern and a name.
_SHAPES = [
    (("://",), r"""://([^\s/"'<>{}:@\0]*:[^\s/"'{}\0]+|[\w-]{20,})@""", "login"),
    (("://",), r"""://([\w.%+-]*:(?!\d+/)[^\s"'<>{}@\0]+)@""", "login"),  # a password with a slash, and no port
    (("%3D", "%3d"), rf"(?i)(?:%3F|%26)(?:{_PARAMETERS})%3D((?:(?!%26){_IN_URL})+)", "signature"),  # a URL in a URL
    (
        ("telegram", "webhookb2"),
        r"(?:api\.telegram\.org/bot|webhook\.office\.com/webhookb2/)([\w:@/-]{20,})",
        "webhook",
    ),
    (("?",), rf"(?i)[?&;~](?:{_PARAMETERS})=(?!\{{)({_IN_URL}+)", "signature"),
    (("?",), r"[?&](?:key|code|auth)=([\w%=-]{20,})", "signature"),
    (("hooks",), r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]+)", "webhook"),
    (("earer ", "Basic "), r"\b(?:[Bb]earer|Basic) ((?=[\w.~+/=-]*[\d=])[\w.~+/=-]{8,})", "authorization"),
    (("PRIVATE KEY",), r"-----BEGIN [A-Z ]*PRIVATE KEY-----\s*((?s:.+?))\s*(?:-----END|\Z)", "private_key"),
    (("hf_", "sk-", "gh", "github_", "glpat", "xox", "KIA", "SIA", "AIza", "wandb_", "eyJ"), _PREFIXED, "token"),
]
_COMPILED = [
    (hints, re.compile(rf"(?<![\w-])({pattern})" if pattern is _PREFIXED else pattern, re.ASCII), name)
    for hints, pattern, name in _SHAPES
]
_SHORTEST_SHAPE = 8

_NAME = r"(?<![\w-])(?P<name>[\w-]{1,80})"
_QUOTED = r"""(?:\(\s*)?[bruBRU]?(?P<quote>["'])(?P<value>(?:(?!(?P=quote)).)+)(?P=quote)"""
_IN_CODE = [
    re.compile(rf"""{_NAME}["']?\]?\s*(?::[\w\[\]|. ]{{1,40}}=|==|[:=])\s*{_QUOTED}"""),
    re.compile(rf"""(?:setdefault|getenv|putenv|get)\(\s*["']{_NAME}["'],\s*{_QUOTED}"""),
    re.compile(rf"""["']{_NAME}["'],[^()]{{0,200}}?default\s*=\s*{_QUOTED}"""),
]
_IN_TEXT = [
    _IN_CODE[0],
    re.compile(rf"""{_NAME}=(?P<value>[^\s"',;&)]+)"""),
    re.compile(r"""(?<!\S)(?P<name>--[\w-]{1,80}) (?P<value>[^\s"'-]\S*)"""),
    re.compile(rf"""(?m)^[ \t]*{_NAME}: (?P<value>[^\s"']+)$"""),
]
_TELLING = re.compile("key|token|pass|pw|bearer|login|secret|cred|auth|cookie|dsn|webhook|pat")


def placeholder(name: str) -> str:
    """It can stand in a URL, and between quotes."""
    return MARK + re.sub(r"[^\w-]", "_", _own_name(name), flags=re.ASCII).strip("-") + ">"


def is_secret(name: str, value: str, *, in_data: bool = False) -> bool:
    """`in_data`: it is a field of a record, where a key or a token is most often the record's own."""
    naming = naming_of(name)
    if naming is Naming.OTHER or MARK in value or _NO_VALUE.fullmatch(value) or _is_file(value):
        return False
    if naming is Naming.SECRET:
        return True
    if naming is Naming.KEY:
        return not in_data and looks_random(value)
    is_one_word = re.fullmatch(r"[\w.~+/=:-]+", value, re.ASCII) is not None
    is_unlike_a_word = len(value) >= 16 or (len(value) >= 7 and any(map(str.isdigit, value)))
    return looks_random(value) or (is_one_word and is_unlike_a_word and not in_data)


@lru_cache(4096)
def naming_of(name: str) -> Naming:
    """Of a variable, a key, an option, or a path that ends in one."""
    if name in ("__key__", "PWD") or len(name) > _LONGEST_NAME or not _TELLING.search(name.lower()):
        return Naming.OTHER
    words = [word.lower() for word in _WORDS.findall(_own_name(name))]
    joined = re.sub(r"_(value|str|string|header)$", "", "_".join(words))
    if _NEVER.search(joined):
        return Naming.OTHER
    if _ALWAYS.search(joined):
        return Naming.SECRET
    if {"token", "secret", "password", "auth", "webhook", "pass", "pat", "login"}.intersection(words):
        return Naming.TOKEN
    return Naming.KEY if "key" in words else Naming.OTHER


def looks_random(value: str) -> bool:
    """Whether a machine made it up, unlike "encoder.layer.0.weight" or "resnet50_v2"."""
    if len(value) < 8 or not value.isascii() or not value.isprintable() or " " in value or _is_file(value):
        return False
    return not all(map(_READABLE.fullmatch, re.split(r"[\W_]+", value)))


def by_shape(text: str) -> Iterator[Span]:
    if len(text) < _SHORTEST_SHAPE:
        return
    for hints, pattern, name in _COMPILED:
        if any(map(text.__contains__, hints)):
            for match in pattern.finditer(text):
                if MARK not in match[0]:
                    yield Span(*match.span(1), name)


def by_name(text: str, *, is_code: bool) -> Iterator[Span]:
    """Values that follow their names, as in `password=x`. In code only a literal is a value."""
    if len(text) < _SHORTEST_SHAPE or not _TELLING.search(text.lower()):
        return
    for pattern in _IN_CODE if is_code else _IN_TEXT:
        for match in pattern.finditer(text):
            if is_secret(match["name"], match["value"]):
                yield Span(*match.span("value"), match["name"])


def _own_name(path: str) -> str:
    last = _LAST_NAME.search(path[-_LONGEST_NAME:])
    return last[1] if last else ""


def _is_file(value: str) -> bool:
    """A setting such as `credentials` often says only where they are."""
    return _FILE.fullmatch(value) is not None or (value.startswith(("/", "./")) and os.path.exists(value))
