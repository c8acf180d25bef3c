"""Where a model's files come from. This one is a folder; `hub` has the other kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from nimble_worker.checkpoints.files import read_json_object
from nimble_worker.core.errors import CorruptModelError, ModelNotFoundError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_READ_SUFFIXES = (".json", ".jinja", ".safetensors")


class Source(Protocol):
    @property
    def label(self) -> str: ...

    def identity(self) -> str:
        """Changes when the files do, and is cheap to ask for."""

    def find(self, *names: str, required: bool = False) -> Path | None:
        """One of these files, if the source has any. One that cannot tell raises if they are `required`."""


@dataclass(frozen=True)
class FolderSource:
    folder: Path

    @property
    def label(self) -> str:
        return str(self.folder)

    def identity(self) -> str:
        paths = sorted(path for path in self.folder.iterdir() if path.suffix in _READ_SUFFIXES)
        # Only where they are read, so that other folders keep the identity that stored files name.
        if not self.find("tokenizer.json"):
            paths += [self.folder / "vocab.txt", self.folder / "merges.txt"]
        if self.find("modules.json"):
            paths += sorted(self.folder.glob("*/config.json"))
        stats = [(path.relative_to(self.folder).as_posix(), path.stat()) for path in paths if path.exists()]
        # The change time too, as a copy can keep a replaced file's size and modification time.
        return repr([str(self.folder), *((n, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats)])

    def find(self, *names: str, required: bool = False) -> Path | None:
        return next((self.folder / name for name in names if (self.folder / name).is_file()), None)


def require(source: Source, name: str) -> Path:
    path = source.find(name, required=True)
    if path is None:
        raise ModelNotFoundError(f"{source.label} has no {name}")
    return path


def weight_files(source: Source) -> Sequence[Path]:
    path = source.find(_SINGLE, _INDEX, required=True)
    if path is None:
        raise ModelNotFoundError(
            f"{source.label} has neither {_SINGLE} nor {_INDEX}; weights are read from safetensors only"
        )
    if path.name == _SINGLE:
        return [path]
    shards = read_json_object(path).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(n, str) and Path(n).name == n for n in shards.values()
    ):
        raise CorruptModelError(f"{path}: weight_map must map each tensor to a file beside the index")
    return [require(source, name) for name in sorted(set(shards.values()))]
