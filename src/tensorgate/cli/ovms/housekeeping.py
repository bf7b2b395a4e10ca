"""The commands that exit without serving. They print OVMS's words, which scripts look for."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tensorgate.backends import Listing
from tensorgate.backends.registry import find_models
from tensorgate.cli.ovms.flags import UsageError
from tensorgate.cli.ovms.settings import model_entry, naming_flags
from tensorgate.config.graphs import GRAPH_FILE
from tensorgate.config.ovms import editing
from tensorgate.config.ovms.models import locate, model_spec
from tensorgate.config.specs import ModelSpec
from tensorgate.repository.disk import Disk
from tensorgate.repository.stores import version_folders


def run(flags: Namespace) -> None:
    repository = flags.model_repository_path
    if flags.list_models:
        if not repository:
            raise UsageError("--list_models needs --model_repository_path, or OVMS_MODEL_REPOSITORY_PATH")
        names = sorted(_servables(Path(repository), Path(), set()))
        print(f"Available servables to serve from path: {repository} are: ", *names, sep="\n")
        return

    command = flags.add_to_config or flags.remove_from_config
    # Before 2025.4 the command itself named the file or its folder.
    given = flags.config_path or (command if isinstance(command, str) else repository)
    if not (given and flags.model_name):
        raise UsageError("give --model_name, and --config_path or --model_repository_path")
    file = Path(given, "config.json") if Path(given).is_dir() else Path(given)
    if flags.add_to_config:
        base_path = flags.model_path or flags.model_name
        written, entry = model_entry(flags, base_path)
        with naming_flags():
            model_spec(entry, locate(base_path, file.parent), ModelSpec(name=""))
        editing.edit(file, partial(editing.with_entry, entry=written), create=True)
    else:
        editing.edit(file, partial(editing.without_entry, name=flags.model_name))
    print(f"Config updated: {file}")


def _servables(root: Path, name: Path, seen: set[Path]) -> Iterator[str]:
    """The folders, at any depth, that hold a graph or a version with a model in it."""
    seen = seen | {(root / name).resolve()}  # a link may lead back up
    for child in _listing(root / name).folders:
        folder = root / name / child
        listing = _listing(folder)
        versions = [_listing(folder / version) for version in version_folders(listing)]
        if GRAPH_FILE in listing.files or any(
            GRAPH_FILE in version.files or find_models(version) for version in versions
        ):
            yield str(name / child)
        elif folder.resolve() not in seen:
            yield from _servables(root, name / child, seen)


def _listing(folder: Path) -> Listing:
    return Disk().list(str(folder)) or Listing(str(folder), [], [], Disk().read)
