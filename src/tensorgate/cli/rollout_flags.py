"""The flags of `tensorgate serve` that say how new versions are rolled out."""

import argparse
from pathlib import Path
from tempfile import TemporaryFile
from typing import get_args

from tensorgate.cli.flags import between
from tensorgate.config.rollouts import MAX_SAMPLE_BYTES, MAX_SAMPLES, Replay, RolloutSettings
from tensorgate.errors import ConfigError


def add_rollout_flags(parser: argparse.ArgumentParser) -> None:
    usual = RolloutSettings()
    group = parser.add_argument_group("rollouts", 'A model\'s "rollout" in config.json overrides these.')
    add = group.add_argument
    add("--no-rollout-checks", action="store_true", help="let any version that loads take over at once")
    add(
        "--settle-seconds",
        type=between(0.0, 1e6),
        metavar="S",
        help="how long new files must stay unchanged (default: from one poll to the next)",
    )
    add(
        "--samples",
        type=between(0, MAX_SAMPLES),
        metavar="N",
        help=f"recent requests kept in memory to check new versions; 0 keeps none (default: {usual.samples})",
    )
    add("--sample-bytes", type=between(1, MAX_SAMPLE_BYTES), metavar="N", help="default: 8 MiB a model")
    add(
        "--replay",
        type=str.lower,
        choices=get_args(Replay),
        help="whether a request may be run twice (default: auto, which is yes on ONNX Runtime and OpenVINO)",
    )
    add("--allow-signature-change", action="store_true", help="accept versions that old clients cannot call")
    add("--max-drift", type=between(0.0), metavar="X", help="hold back outputs that differ by more")
    add("--max-slowdown", type=between(1.0), metavar="X", help="hold back a version over X times as slow")
    add("--canary-percent", type=between(0.0, 100), metavar="P", help="try a new version on P%% of calls")
    add("--shadow", action="store_true", help="try a new version on copies of calls")
    add(
        "--promote-after",
        type=between(0),
        metavar="N",
        help=f"calls that end a trial; 0 waits for `tensorgate rollout` (default: {usual.promote_after})",
    )
    add(
        "--max-error-rate",
        type=between(0.0, 1),
        metavar="R",
        help=f"roll back a trial that fails more than this share of calls (default: {usual.max_error_rate})",
    )
    add(
        "--rollout-state", metavar="DIR", help="keep holds and rollbacks here, so that they outlast a restart"
    )
    parser.set_defaults(**{name: getattr(usual, name) for name in usual.__struct_fields__})


def read_rollout(flags: argparse.Namespace) -> RolloutSettings | None:
    settings = RolloutSettings(**{name: getattr(flags, name) for name in RolloutSettings.__struct_fields__})
    if flags.no_rollout_checks and settings != RolloutSettings():
        raise ConfigError("--no-rollout-checks turns off what the other rollout flags set; give only one")
    if folder := settings.rollout_state:
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()
        except OSError as error:
            raise ConfigError(
                f"--rollout-state {folder!r} must be a writable folder: {error.strerror}"
            ) from None
    return None if flags.no_rollout_checks else settings
