"""`bbp check`"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from bbp.analyses.tables.formats import text_table
from bbp.cli.options import json_option
from bbp.cli.output import echo
from bbp.core.declaring import declared
from bbp.core.errors import BbpError
from bbp.core.settings import Resources
from bbp.core.sizes import format_size

if TYPE_CHECKING:
    from bbp.measure.check import Diagnosis

KERNELS = {"bbp": "bbp's C kernels", "triton": "bbp's Triton kernel", "torch": "torch's operators"}


@click.command("check", short_help="Test that bbp gives right numbers on this machine.")
@click.option("--device", default=Resources.device, metavar="NAME", help=declared(Resources)["device"].help)
@json_option
def command(device: str, as_json: bool) -> None:
    """Show the device, versions and kernels in use, and test them on a tiny model with random weights.

    The model is profiled on the device in each precision, and compared with plain forward passes on the CPU.
    Nothing is downloaded, and no database is touched.
    """
    from bbp.measure.check import diagnose

    diagnosis = diagnose(device)
    echo(json.dumps(asdict(diagnosis), indent=2) if as_json else _describe(diagnosis))
    if diagnosis.problems:
        cure = "Do not rely on what failed. Try another --device, or BBP_NATIVE=0 to turn bbp's own kernels off."
        raise BbpError("\n  ".join([f"The check failed. {cure}", *diagnosis.problems]))


def _describe(diagnosis: "Diagnosis") -> str:
    lines = [
        diagnosis.choice,
        f"Device: {diagnosis.device}" + (f", with {format_size(diagnosis.memory)} to use" if diagnosis.memory else ""),
        "Versions: " + ", ".join(f"{name} {number}" for name, number in diagnosis.versions.items() if number),
    ]
    if diagnosis.kernels:
        lines.append(f"Matrix products: {KERNELS[diagnosis.kernels['matrix']]}")
        lines.append(f"Metrics: {KERNELS[diagnosis.kernels['metric']]}")
    rows = [
        [x.dtype, "failed" if x.difference is None else f"{x.difference:.1e}", f"{x.tolerance:.1e}"]
        for x in diagnosis.trials
    ]
    lines += ["", "A tiny model on this device, against plain forward passes on the CPU:"]
    lines.append(text_table(["precision", "relative difference", "allowed"], rows, left=1))
    if not diagnosis.problems:
        lines += ["", "All checks passed."]
    return "\n".join(lines)
