"""python -m soak [--short] [--seconds S] [--requests N] [--log FILE] [-- FLAGS OF tensorgate serve]"""

import argparse
import resource
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop

from soak.report import report
from soak.run import SHORT, Plan, soak
from soak.verdicts import judge


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m soak", description="Load and faults against a real server."
    )
    add = parser.add_argument
    add("--short", action="store_true", help="each fault once, and no verdict on rates or resources")
    add("--seconds", type=float, help=f"of mixed load, at least (default: {Plan.seconds})")
    add("--requests", type=int, help=f"right answers needed (default: {Plan.requests:,})")
    add("--log", type=Path, metavar="FILE", help="keep the server's log here")
    add("server_flags", nargs="*", metavar="-- FLAG", help="more flags for tensorgate serve")
    flags = vars(parser.parse_args())
    plan, log = SHORT if flags.pop("short") else Plan(), flags.pop("log")
    plan = replace(plan, **{name: value for name, value in flags.items() if value is not None})

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a flood holds a connection for each request
    with TemporaryDirectory(prefix="tensorgate-soak-") as folder:
        record = uvloop.run(soak(plan, Path(folder)))
    if log:
        log.write_text("".join(record.log), encoding="utf-8")
    verdicts = judge(plan, record)
    print(report(record, verdicts))
    return 0 if all(verdict.kept for verdict in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
