"""Copy a bundle to a URL, as Lightning does its checkpoints. The crash writer runs this as a program."""

import sys
from pathlib import Path

import fsspec

from .._report.wording import printable
from .._util.secrets import Secrets
from .manifest import MANIFEST, read_manifest


def check_url(url: str) -> None:
    """Raise ValueError if fsspec cannot open a URL, so that the user learns of it before a crash hours later."""
    try:
        for part in url.split("::"):
            fsspec.get_filesystem_class(part.partition("://")[0])
    except (ImportError, ValueError) as error:
        raise ValueError(f"dirpath is a URL that fsspec cannot open: {error}") from error


def upload(folder: Path, url: str, with_data: bool = True) -> str:
    """Bring the copy up to date, and return what to tell the user. The copy is valid at each moment."""
    target = f"{url.rstrip('/')}/{folder.name}"
    try:
        system, root = fsspec.core.url_to_fs(target)
        system.makedirs(root, exist_ok=True)
        data = read_manifest(folder).data_files
        there = {name.rpartition("/")[2] for name in system.find(root)}
        small = [file.name for file in folder.glob("[!.]*") if file.name not in (*data, MANIFEST)]
        for name in small:
            system.put_file(str(folder / name), f"{root}/{name}")
        if with_data:
            missing = [name for name in data if name not in there]
            for name in [*missing, MANIFEST]:  # the manifest comes last, so that it lists no file that is not there
                system.put_file(str(folder / name), f"{root}/{name}")
            for name in there - {*small, *data, MANIFEST}:
                system.rm_file(f"{root}/{name}")
    except Exception as error:  # each backend has its own
        failure = _without_secrets(f"{url} ({type(error).__name__}: {error})", url)
        return f"The bundle could not be uploaded to {failure}. It is in {folder}"
    return f"The bundle is uploaded to {_without_secrets(target, url)}"


def _without_secrets(text: str, url: str) -> str:
    """Scrub a text, also of the URL's password, which a backend's error may quote by itself."""
    secrets = Secrets()
    secrets.learn_shapes(url)
    return secrets.scrub(text)


if __name__ == "__main__":
    print(f"cudasafe: {printable(upload(Path(sys.argv[1]), sys.argv[2]))}", file=sys.stderr)
