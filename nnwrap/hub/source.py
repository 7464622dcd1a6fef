"""A publisher's files, in a folder or on the Hugging Face Hub. Only text and safetensors are ever read."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from nnwrap.core.dtypes import Array
from nnwrap.core.extras import LazyModule
from nnwrap.errors import Error, FileError, listed, located
from nnwrap.interchange import safetensors_files

hub = LazyModule("huggingface_hub", "pretrained")

MOST_TEXT_BYTES = 2**27
_SECONDS = 20  # to wait for the Hub
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
Files = Mapping[str, str]  # the text of each by its name


@contextmanager
def about(name: str) -> Iterator[None]:
    """Say in any error which published model it concerns. A place in a family's file would be no help."""
    try:
        yield
    except Error as error:
        inner = f"{error.where}: " if error.where and not error.where.startswith(os.path.dirname(__file__)) else ""
        error.args, error.where = (f"{name}: {inner}{error.args[0]}",), None
        raise


def parsed(files: Files, name: str, kind: type = dict) -> Any:
    """The contents of a JSON file, which are empty if there is none."""
    try:
        value = json.loads(files[name]) if name in files else kind()
    except (ValueError, RecursionError) as error:
        raise FileError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise FileError(f"{name} must hold a JSON {'object' if kind is dict else 'array'}")
    return value


class Source:
    """A folder, which may be relative to `beside`, or else a name on the Hub. All files come from one commit."""

    def __init__(self, name: str, revision: str | None = None, beside: Path = Path()) -> None:
        self.name, self.revision = name, revision
        self.folder = next((path for path in (beside / name, Path(name).expanduser()) if os.path.isdir(path)), None)
        self.folder = self.folder and self.folder.absolute()

    @cached_property
    def _listing(self) -> set[str] | None:
        """The files on the Hub, or None if that cannot be reached and its cache must do."""
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name) or os.path.exists(self.name):
            raise FileError("there is no such folder, and it is not a name such as 'google-bert/bert-base-uncased'")
        try:
            info = hub.model_info(self.name, revision=self.revision, timeout=_SECONDS)
        except Exception as error:  # its HTTP client's errors have no base of their own
            if isinstance(hub.try_to_load_from_cache(self.name, "config.json", revision=self.revision), str):
                return None
            raise FileError(f"there is no such folder, and the Hub does not give it: {error}") from None
        return {file.rfilename for file in info.siblings}

    def _downloaded(self, file: str) -> Path | None:
        if self._listing is None:
            path = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        elif file not in self._listing:
            return None
        else:
            try:
                path = hub.hf_hub_download(self.name, file, revision=self.revision)
            except Exception as error:
                raise FileError(f"cannot download {file}: {error}") from None
        if not isinstance(path, str):
            return None
        self.revision = Path(path).parents[file.count("/")].name
        return Path(path)

    def path(self, file: str) -> Path | None:
        """Where one of its files lies on this machine, if it has that one."""
        safetensors_files.check_inside(file)
        if self.folder is None:
            return self._downloaded(file)
        return self.folder / file if (self.folder / file).is_file() else None

    def texts(self, *files: str) -> dict[str, str]:
        """Those of these files that it has."""
        found = {}
        for file in files:
            if path := self.path(file):
                if path.stat().st_size > MOST_TEXT_BYTES:
                    raise FileError(f"{file} is larger than {MOST_TEXT_BYTES >> 20} MiB, which is the limit")
                try:
                    found[file] = path.read_text("utf-8-sig")
                except UnicodeDecodeError as error:
                    raise FileError(f"{file} is not UTF-8 text: {error}") from None
        return found

    @cached_property
    def shards(self) -> dict[str, tuple[Path, tuple[int, ...]]]:
        """The file and the shape of each stored array."""
        if self.path(_WEIGHTS):
            names = [_WEIGHTS]
        elif index := self.path(_INDEX):
            names = list(dict.fromkeys(safetensors_files.weight_map(index).values()))
        elif self.folder is None and self._listing is None:
            raise FileError("the Hub cannot be reached, and its cache on this machine lacks the weights")
        else:
            raise FileError(
                f"it has no {_WEIGHTS}. Pickled weights, such as pytorch_model.bin, can run code and are never opened. "
                "`save_pretrained` in transformers converts them."
            )
        paths = {name: self.path(name) for name in names}
        if missing := [name for name, path in paths.items() if path is None]:
            raise FileError(f"these shards are missing: {listed(missing)}")
        found: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for name, path in paths.items():
            assert path is not None
            with located(name), safetensors_files.opened(path) as file:
                found |= {key: (path, tuple(file.get_slice(key).get_shape())) for key in file.keys()}  # noqa: SIM118
        return found

    def array(self, key: str) -> Array:
        """One stored array. The file is opened for each, so that no more of it stays in memory."""
        with safetensors_files.opened(self.shards[key][0], [key]) as file:
            return file.get_tensor(key)  # type: ignore[no-any-return]
