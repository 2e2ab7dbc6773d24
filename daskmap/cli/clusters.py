"""`daskmap doctor` and `daskmap calibrate`."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from daskmap.api.clusters import local_cluster
from daskmap.cli.commands import add_command
from daskmap.cli.connection import add_connection_arguments, open_client
from daskmap.cli.output import check_writable
from daskmap.errors import DaskmapError

_DOCTOR_EXAMPLES = "\ndaskmap doctor\ndaskmap doctor tcp://head:8786"
_CALIBRATE_EXAMPLES = "\ndaskmap calibrate --scheduler-file scheduler.json -o machine.json"


def register(commands: Any) -> None:
    """Add `doctor` and `calibrate` to the parser's subcommands."""
    doctor_parser = add_command(commands, doctor, _DOCTOR_EXAMPLES)
    calibrate_parser = add_command(commands, calibrate, _CALIBRATE_EXAMPLES)
    for parser in (doctor_parser, calibrate_parser):
        add_connection_arguments(parser, "scheduler", "default: Dask's scheduler-address setting")
    calibrate_parser.add_argument(
        "-o", "--output", type=Path, default="machine.json", metavar="FILE", help="default: %(default)s"
    )
    calibrate_parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def doctor(arguments: argparse.Namespace) -> int:
    """Say what is wrong with this host and a cluster. Exits with 1 if anything is."""
    from daskmap.report import diagnosis
    from daskmap.report.doctor import cluster_lines, finding_lines, host_lines
    from daskmap.runtime.cluster.admin.diagnostics import gather_cluster_facts, local_versions, this_host

    host = this_host()
    versions = local_versions()
    print(*host_lines(host, versions), "", sep="\n")
    with open_client(arguments) as client:
        if client:
            cluster = gather_cluster_facts(client, arguments.timeout)
            print(*cluster_lines(cluster), "", sep="\n")
            findings = diagnosis.diagnose_cluster(cluster, versions)
        else:
            print("No scheduler was named, so no cluster was examined.")
            findings = {finding: ["this host"] for finding in diagnosis.diagnose_host(host)}
    print(*finding_lines(findings), sep="\n")
    return any(finding.is_problem for finding in findings)


def calibrate(arguments: argparse.Namespace) -> int:
    """Measure an idle cluster's speeds, for Machine.load. With no scheduler, those of a local cluster."""
    from daskmap.report.calibration import calibration_lines, dumps
    from daskmap.runtime.cluster.admin import calibration
    from daskmap.runtime.cluster.admin.diagnostics import gather_cluster_facts

    output = arguments.output
    check_writable(output, arguments.overwrite)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(open_client(arguments)) or stack.enter_context(local_cluster())
        failures = gather_cluster_facts(client, arguments.timeout).failures
        if failures:
            address, failure = next(iter(failures.items()))
            raise DaskmapError(f"cannot measure worker {address}: {failure}")
        measured = calibration.calibrate(client)
    print(*calibration_lines(measured), sep="\n")
    output.write_text(dumps(measured))
    print(f"Saved. Use it with dm.Machine.load({str(output)!r}), or set daskmap.calibration to that path.")
    return 0
