"""The folder of an INT8 version: what goes in beside the new network, and how it comes to be served."""

import os
import shutil
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorgate.backends.mapping import MAPPING_FILE
from tensorgate.config.files import prefixed
from tensorgate.errors import ConfigError
from tensorgate.repository.disk import Disk
from tensorgate.repository.stores import version_folders

SUFFIX = ".int8"
_OTHER_FORMS = shutil.ignore_patterns(
    "model.*", "openvino_model.*", "pytorch_model*", "tf_model.*", "onnx", "openvino"
)
_UNRELATED = shutil.ignore_patterns(".*", f"*{SUFFIX}")


def copy_companions(original: Path, network: Path, version: Path, has_task: bool) -> Path:
    """Makes `version` with what it needs of `original`, less the `network`. Returns the folder for that."""
    if not has_task:
        version.mkdir(parents=True)
        if (mapping := network.with_name(MAPPING_FILE)).exists():
            shutil.copyfile(mapping, version / MAPPING_FILE)
        return version
    parts = {Path(part).name for part in Disk().parts(str(network))} - {MAPPING_FILE}

    def left_out(folder: str, names: list[str]) -> set[str]:
        weights = parts | _OTHER_FORMS(folder, names) if Path(folder) == network.parent else set()
        return weights | _UNRELATED(folder, names)

    shutil.copytree(original, version, ignore=left_out, copy_function=shutil.copyfile)
    for folder in (version, *filter(Path.is_dir, version.rglob("*"))):
        folder.chmod(folder.stat().st_mode | 0o700)  # the original may be read-only
    return version / network.parent.relative_to(original)


def new_folder(beside: Path, model: str) -> Path:
    """An earlier one is never added to, since its config would then serve the new version."""
    stem = model.replace("/", "--")
    names = chain([stem], (f"{stem}-{number}" for number in count(2)))
    return next(folder for name in names if not os.path.lexists(folder := beside.with_name(name + SUFFIX)))


def check_destination(folder: Path) -> None:
    """It must be able to take a numbered version, without that hiding a model which is there."""
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ConfigError(f"cannot write to {str(folder)!r}; name another folder with --to")
    listing = Disk().list(str(folder)) if folder.exists() else None
    if listing and (listing.files or listing.folders) and not version_folders(listing):
        raise ConfigError(
            f"{str(folder)!r} holds other files; name a new folder, or one of numbered versions, with --to"
        )


def publish(version: Path, folder: Path, after: int) -> Path:
    """Adds it to `folder` whole, with a number above `after` and above all that are there."""
    with prefixed(f"cannot write to {str(folder)!r}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=folder) as hidden:
            copy = Path(shutil.copytree(version, Path(hidden, "version")))
            listing = Disk().list(str(folder))
            assert listing
            return copy.rename(folder / str(max([after, *map(int, version_folders(listing))]) + 1))
