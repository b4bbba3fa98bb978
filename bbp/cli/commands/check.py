"""`bbp check`"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from bbp.cli.options import device_option, json_option
from bbp.core.errors import BbpError
from bbp.core.sizes import format_size
from bbp.report.table_formats import text_table

if TYPE_CHECKING:
    from bbp.measure.check import Diagnosis

KERNELS = {"bbp": "bbp's C kernels", "triton": "bbp's Triton kernel", "torch": "torch's operators"}


@click.command("check", short_help="Test that bbp gives right numbers on this machine.")
@device_option
@json_option
def command(device: str, as_json: bool) -> None:
    """Show the device, versions and kernels in use, and test them on a tiny model with random weights.

    The model is profiled on the device in each precision, and compared with plain forward passes on the CPU.
    Nothing is downloaded, and no database is touched.
    """
    from bbp.measure.check import diagnose

    found = diagnose(device)
    click.echo(json.dumps(asdict(found), indent=2) if as_json else _describe(found))
    if found.problems:
        cure = "Do not rely on what failed. Try another --device, or BBP_NATIVE=0 to turn bbp's own kernels off."
        raise BbpError("\n  ".join([f"The check failed. {cure}", *found.problems]))


def _describe(found: "Diagnosis") -> str:
    lines = [
        found.choice,
        f"Device: {found.device}" + (f", with {format_size(found.memory)} to use" if found.memory else ""),
        "Versions: " + ", ".join(f"{name} {number}" for name, number in found.versions.items() if number),
    ]
    if found.kernels:
        lines.append(f"Matrix products: {KERNELS[found.kernels['matrix']]}")
        lines.append(f"Metrics: {KERNELS[found.kernels['metric']]}")
    rows = [
        [x.dtype, "failed" if x.difference is None else f"{x.difference:.1e}", f"{x.tolerance:.1e}"]
        for x in found.trials
    ]
    lines += ["", "A tiny model on this device, against plain forward passes on the CPU:"]
    lines.append(text_table(["precision", "relative difference", "allowed"], rows, left=1))
    if not found.problems:
        lines += ["", "All checks passed."]
    return "\n".join(lines)
