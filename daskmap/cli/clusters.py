"""`daskmap doctor` and `daskmap calibrate`."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from daskmap.api.clusters import local_cluster
from daskmap.cli.commands import add_command
from daskmap.cli.connection import add_connection, open_client
from daskmap.cli.output import writable
from daskmap.errors import DaskmapError


def register(commands: Any) -> None:
    examining = add_command(commands, doctor, "\ndaskmap doctor\ndaskmap doctor tcp://head:8786")
    measuring = add_command(commands, calibrate, "\ndaskmap calibrate --scheduler-file scheduler.json -o machine.json")
    for each in (examining, measuring):
        add_connection(each, "scheduler", "default: Dask's scheduler-address setting")
    measuring.add_argument(
        "-o", "--output", type=Path, default="machine.json", metavar="FILE", help="default: %(default)s"
    )
    measuring.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def doctor(arguments: argparse.Namespace) -> int:
    """Say what is wrong with this host and a cluster. Exits with 1 if anything is."""
    from daskmap.report import diagnosis
    from daskmap.report.doctor import cluster_lines, finding_lines, host_lines
    from daskmap.runtime.cluster.admin.diagnostics import examine, own_versions, this_host

    host, versions = this_host(), own_versions()
    print(*host_lines(host, versions), "", sep="\n")
    with open_client(arguments) as client:
        if client:
            cluster = examine(client, arguments.timeout)
            print(*cluster_lines(cluster), "", sep="\n")
            findings = diagnosis.of_cluster(cluster, versions)
        else:
            print("No scheduler was named, so no cluster was examined.")
            findings = {finding: ["this host"] for finding in diagnosis.of_host(host)}
    print(*finding_lines(findings), sep="\n")
    return any(finding.is_problem for finding in findings)


def calibrate(arguments: argparse.Namespace) -> int:
    """Measure an idle cluster's speeds, for Machine.load. With no scheduler, those of a local cluster."""
    from daskmap.report.calibration import dumps, lines
    from daskmap.runtime.cluster.admin import calibration
    from daskmap.runtime.cluster.admin.diagnostics import examine

    output = writable(arguments.output, arguments.overwrite)
    with open_client(arguments) as given, contextlib.nullcontext(given) if given else local_cluster() as client:
        for address, failure in examine(client, arguments.timeout).failures.items():
            raise DaskmapError(f"cannot measure worker {address}: {failure}")
        measured = calibration.calibrate(client)
    print(*lines(measured), sep="\n")
    output.write_text(dumps(measured))
    print(f"Saved. Use it with dm.Machine.load({str(output)!r}), or set daskmap.calibration to that path.")
    return 0
