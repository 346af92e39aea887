"""Recognise a secret by the name that it is stored under, or by the shape of its text. Standard library only."""

import os
import re
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

MARK = "<withheld:"
ENVIRONMENT = "environment"  # the name under which a copy of the whole environment is withheld
LARGEST_GROUP = 32  # entries in a group of tokens or keys. A larger group is a vocabulary or an index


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
_SPECIAL_TOKEN = re.compile(r"<.+>|\[.+\]")
_GROUP_NAME = re.compile(r"(?i)(token|key)s?$")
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
_IN_PASSWORD = r"""(?:(?!://)[^\s"'{}\0])"""
_HOST = r"(?:[\w-]+\.)+(?:[a-z]{2,}|\d+)"
_GAP = r"""(?:["'],)?(?:\s|\\[nt\n])++["']?"""  # between two words of a command or a file, also as source code has them
_WORD = r"""(?![$%{<-])((?<=")[^"\n{]+(?=")|(?<=')[^'\n{]+(?=')|[^\s"'\\{\0]+)"""
_ARGUMENTS = r"(?:(?!&&| \| )[^\n]|(?<=[\\,])\n){0,600}?"
_PASSWORD_OPTIONS = {  # by the program. A long option says what it is, and is known by its name
    "mysql": """-p["']?""",
    "mariadb": """-p["']?""",
    "7z": """-p["']?""",
    "sshpass": f"-p(?:{_GAP})?",
    "docker login": f"-p{_GAP}",
    "az login": f"-p{_GAP}",
    "mongo": f"-p{_GAP}",
    "redis-cli": f"-a{_GAP}",
    "sqlcmd": f"-P{_GAP}",
    "zip": f"-P{_GAP}",
    "curl": rf"""(?:-[a-zA-Z]*[uU]|--(?:proxy-)?user)(?:{_GAP}|=?["']?)[^\s"':]*:(?!//)""",
}
_ACCOUNT = rf"(?:login|account){_GAP}[^\s\\]+"
# Each row has hints, a pattern and a name. The slow pattern is tried only on a text that contains one of the hints.
_SHAPES = [
    (("://",), r"""://([^\s/"'<>{}:\0]*:[^\s/"'{}\0]+|[\w-]{20,})@""", "login"),
    # A password with a slash ends at the first @ that a host follows, or else at the last. A port is no password.
    (("://",), rf"://([\w.%+-]*:(?!\d+/)(?:{_IN_PASSWORD}+?(?=@{_HOST}(?![\w@.-]))|{_IN_PASSWORD}+))@", "login"),
    (("://",), rf"://([\w-]+:\d+/{_IN_PASSWORD}*?)@{_HOST}[:/]", "login"),
    *(
        ((program,), rf"{program}{_ARGUMENTS}{_GAP}{option}{_WORD}", "password")
        for program, option in _PASSWORD_OPTIONS.items()
    ),
    # The next two find a password in a netrc file, after its login and before it.
    (
        ("password",),
        rf"\b(?:machine{_GAP}[^\s\\]+|default)(?:{_GAP}{_ACCOUNT}){{1,2}}{_GAP}password{_GAP}{_WORD}",
        "password",
    ),
    (("password",), rf"\bmachine{_GAP}[^\s\\]+{_GAP}password{_GAP}{_WORD}(?={_GAP}{_ACCOUNT})", "password"),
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
_SHORTEST_SHAPE = 8  # characters, as are the next four
_SHORTEST_RANDOM = 8
_SHORTEST_TOKEN = 16
_SHORTEST_TOKEN_WITH_DIGITS = 7
_COMPARED_PREFIX = 8  # of a variable's value, to tell that it is this process's own

_NAME = r"(?<![\w-])(?P<name>[\w-]{1,80})"
_QUOTED = r"""(?:\(\s*)?[bruBRU]?(?P<quote>["'])(?P<value>(?:(?!(?P=quote)).)+)(?P=quote)"""
_IN_XML = [
    re.compile(rf"<(?:\w+:)?{_NAME}(?: [^<>]*)?>\s*+(?:<!\[CDATA\[)?(?P<value>[^<\n]{{1,2000}}?)(?:\]\]>)?\s*+</"),
    re.compile(rf"""{_NAME}["']\s+value={_QUOTED}"""),
    re.compile(r"<name>(?P<name>[\w.-]{1,80})</name>\s*<value>(?P<value>[^<\n]+)</"),
]
_IN_CODE = [
    re.compile(rf"""{_NAME}["']?\]?\s*(?::[\w\[\]|. ]{{1,40}}=|==|[:=])\s*{_QUOTED}"""),
    re.compile(rf"""(?:setdefault|getenv|putenv|get)\(\s*["']{_NAME}["'],\s*{_QUOTED}"""),
    re.compile(rf"""["']{_NAME}["'],[^()]{{0,200}}?default\s*=\s*{_QUOTED}"""),
    *_IN_XML,
]
_IN_TEXT = [
    _IN_CODE[0],
    *_IN_XML,
    re.compile(rf"""{_NAME}=(?P<value>[^\s"',;&)]+)"""),
    re.compile(r"""(?<!\S)(?P<name>--[\w-]{1,80}) (?P<value>[^\s"'-]\S*)"""),
    re.compile(rf"""(?m)^[ \t]*{_NAME}(?::| +=) +(?P<value>[^\s"']+)\r?$"""),
]
_STRING = re.compile(r"""(?s:("{3}|'{3})(.*?)\1)|(["'])((?:\\.|(?!\3)[^\\\n])*)\3""")
_GROUP = re.compile(rf"""{_NAME}["']?\s*[:=]\s*(?:dict)?[{{\[(](?P<members>[^{{}}\[\]()]{{1,4000}})[}}\])]""")
_MEMBER = re.compile(rf"""(?:["']?{_NAME}["']?\s*[:=]\s*)?{_QUOTED}""")
_VARIABLE = re.compile(r"""(?:\\n|(?<!\w))([A-Za-z_]\w*)(?:\\?["'],| *=|\\?["']?:)\s*\\?["']?""")
_SECRET_WORD = re.compile("key|token|pass|pw|bearer|login|secret|cred|auth|cookie|dsn|webhook|pat")


def placeholder(name: str) -> str:
    """Return the text that replaces a secret of this name. It is valid in a URL and between quotes."""
    return MARK + re.sub(r"[^\w-]", "_", _own_name(name), flags=re.ASCII).strip("-") + ">"


def is_secret(name: str, value: str, *, in_data: bool = False) -> bool:
    """Return whether a value that is stored under this name is a secret.

    `in_data` says that it is a field of a record, where a key or a token is most often the record's own.
    """
    naming = naming_of(name)
    if naming is Naming.OTHER or MARK in value or _NO_VALUE.fullmatch(value) or _is_file(value):
        return False
    if "token" in name.lower() and _SPECIAL_TOKEN.fullmatch(value):
        return False
    if naming is Naming.SECRET:
        return True
    if naming is Naming.KEY:
        return not in_data and looks_random(value)
    is_one_word = re.fullmatch(r"[\w.~+/=:-]+", value, re.ASCII) is not None
    is_unlike_a_word = len(value) >= (_SHORTEST_TOKEN_WITH_DIGITS if any(map(str.isdigit, value)) else _SHORTEST_TOKEN)
    return looks_random(value) or (is_one_word and is_unlike_a_word and not in_data)


def member_name(group: str, key: str) -> str | None:
    """Return the name by which to judge an entry of a group: the entry "hub" of `tokens` is a "hub_token".

    It is None unless the group is one of tokens or keys. The entries of a list have an empty `key`.
    """
    singular = group.rstrip("sS")
    if not _GROUP_NAME.search(group) or naming_of(singular) is Naming.OTHER:
        return None
    if key:
        return f"{key}_{_own_name(singular)}"
    return singular if "token" in singular.lower() else None  # a list of keys is an index


def is_environment(names: set[str]) -> bool:
    """Return whether variables with these names are a copy of the process's environment."""
    if not any(map(str.isupper, names)):
        return False
    shared = names.intersection(os.environ)
    return len(shared) > 2 and ("PATH" in shared or 2 * len(shared) > len(os.environ))


@lru_cache(4096)
def naming_of(name: str) -> Naming:
    """Classify the name of a variable, a key or an option, or a path that ends in one."""
    if name in ("__key__", "PWD") or len(name) > _LONGEST_NAME or not _SECRET_WORD.search(name.lower()):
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
    """Return whether a value looks generated, unlike "encoder.layer.0.weight" or "resnet50_v2"."""
    if (
        len(value) < _SHORTEST_RANDOM
        or not value.isascii()
        or not value.isprintable()
        or " " in value
        or _is_file(value)
    ):
        return False
    return not all(map(_READABLE.fullmatch, re.split(r"[\W_]+", value)))


def by_shape(text: str) -> Iterator[Span]:
    """Find the secrets that their own form gives away, such as a URL's login or a token with a known prefix."""
    if len(text) < _SHORTEST_SHAPE:
        return
    for hints, pattern, name in _COMPILED:
        if any(map(text.__contains__, hints)):
            for match in pattern.finditer(text):
                if MARK not in match[0]:
                    yield Span(*match.span(1), name)
    if "PATH" in text or "HOME" in text:
        yield from _environment_in(text)


def by_name(text: str, *, is_code: bool) -> Iterator[Span]:
    """Find the secrets that follow their names, as in `password=x`. In code, only a literal counts as a value."""
    if len(text) < _SHORTEST_SHAPE or not _SECRET_WORD.search(text.lower()):
        return
    for pattern in _IN_CODE if is_code else _IN_TEXT:
        for match in pattern.finditer(text):
            if is_secret(match["name"], match["value"]):
                yield Span(*match.span("value"), match["name"])
    for group in _GROUP.finditer(text):
        yield from _members_of(group)
    if is_code:
        for string in _STRING.finditer(text):
            yield from _in_string(string)


def _in_string(string: re.Match[str]) -> Iterator[Span]:
    """Find named secrets in a string literal of source code, but not format fields that are still to be filled in."""
    inside = 2 if string[1] else 4  # the group with the contents of a triple-quoted string, or of another
    text = string[inside].replace("\\n", "\r\n")  # this keeps the positions
    for start, end, name in by_name(text, is_code=False):
        if text[start] not in "{%":
            yield Span(string.start(inside) + start, string.start(inside) + end, name)


def _members_of(group: re.Match[str]) -> Iterator[Span]:
    """Find the secrets among the members of a dict, a list or a tuple that is written out."""
    is_secrets = naming_of(group["name"]) is Naming.SECRET
    members = list(_MEMBER.finditer(group.string, *group.span("members")))
    if len(members) > LARGEST_GROUP:
        return
    for member in members:
        name = group["name"] if is_secrets else member_name(group["name"], member["name"] or "") or ""
        is_named = not is_secrets and naming_of(name) is Naming.SECRET
        if (is_named or looks_random(member["value"])) and is_secret(name, member["value"]):
            yield Span(*member.span("value"), name)


def _environment_in(text: str) -> Iterator[Span]:
    """Find a copy of the environment in any notation, from its first variable to its last.

    Only this process's own values show that it is a copy.
    """
    variables = [each for each in _VARIABLE.finditer(text) if each[1].isupper() or each[1] in os.environ]
    own = {
        each[1] for each in variables if text.startswith(os.environ.get(each[1], "\0")[:_COMPARED_PREFIX], each.end())
    }
    if is_environment(own):
        end = (text + "\n").index("\n", variables[-1].end())
        yield Span(variables[0].start(1), end, ENVIRONMENT)


def _own_name(path: str) -> str:
    """Return the last name in a path such as `config.hub.token`."""
    last = _LAST_NAME.search(path[-_LONGEST_NAME:])
    return last[1] if last else ""


def _is_file(value: str) -> bool:
    """Return whether a value is a file's path. A setting such as `credentials` often says only where they are."""
    return _FILE.fullmatch(value) is not None or (value.startswith(("/", "./")) and os.path.exists(value))
