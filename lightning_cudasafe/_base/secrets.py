"""Tell what must stay out of a bundle, which people pass around. Standard library only."""

import re

_NAMES = re.compile(r"(^|_)(API_?)?(KEY|TOKEN|AUTH|PASS|PWD|DSN)$|API_?KEY|_KEY_|SECRET|PASSW|CREDENTIAL|WEBHOOK", re.I)
_IN_A_URL = re.compile(r"://[^/\s]*@")


def is_withheld(value: object) -> bool:
    """Whether this is a string or bytes from a bundle in which a secret has been replaced."""
    if isinstance(value, bytes):
        return bytes.__contains__(value, b"<withheld:")
    return isinstance(value, str) and str.__contains__(value, "<withheld:")


def is_secret(name: str, value: object) -> bool:
    return isinstance(value, (str, bytes)) and bool(_NAMES.search(name) or _IN_A_URL.search(str(value)))


def without_secrets(words: list[str]) -> list[str]:
    """Of a command line, where a value follows its name after a space or an equals sign."""
    names = [re.sub(r"\W", "_", word.partition("=")[0]) for word in words]
    after = ["", *(name if "=" not in word else "" for name, word in zip(names, words, strict=True))]
    hidden = [is_secret(names[at] if "=" in word else after[at], word) for at, word in enumerate(words)]
    return ["(hidden)" if is_hidden else word for word, is_hidden in zip(words, hidden, strict=True)]
