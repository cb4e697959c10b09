"""Compiles model.tflite for an Ethos-U with Vela, and reads Vela's estimates."""

import configparser
import csv
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError, listing, suggest
from stages.lib.step.console import say, warn
from stages.lib.step.files import write_json
from stages.lib.step.job import Job
from stages.targets.litert.ports import COMPILED, MODEL
from stages.targets.litert.settings import LitertSettings

LAYERS_SHOWN = 8

Row = dict[str, str]


def compile_for_npu(job: Job, settings: LitertSettings, folder: Path, nodes: Mapping[str, str]) -> dict[str, Any]:
    """Adds the compiled file and the report's panel to `folder`, and returns what provenance.json records.

    Vela names a layer after its result, and `nodes` leads from there to the name that the user knows.
    """
    work = job.work / "vela"
    work.mkdir()
    shutil.copyfile(folder / MODEL, work / MODEL)
    _write_config(job.file("vela_config"), settings, work / "vela.ini")
    printed = _run(settings, work, job.logs / "vela.log")
    (summary,) = _table(next(work.glob("*_summary_*.csv")))
    layers = _table(next(work.glob("*_per-layer.csv")))
    for row in layers:
        row["label"] = f"{nodes.get(row['Name'], row['Name'])} ({row['Original Operator']})"

    # With all data in SRAM, Vela books the weights as on-chip flash.
    areas = ("sram", "on_chip_flash") if settings.vela_system[1] == "Sram_Only" else ("sram",)
    sram = sum(_bytes(summary, area) for area in areas)
    if settings.memory_limit and sram > settings.memory_limit:
        remedy = "Try `optimise: size`, or use" if settings.optimise == "performance" else "Use"
        raise UserError(
            f"Vela's plan needs {sram:,} bytes of SRAM, and `memory_limit` is {settings.memory_limit:,}. "
            f"{remedy} a smaller input size or a higher limit."
        )
    counts = {unit: int(count) for unit, count in re.findall(r"^(CPU|NPU) operators = (\d+)", printed, re.MULTILINE)}
    metrics: dict[str, Any] = {
        # Rounded down, so that 100 means all of them.
        "npu_share": 1000 * counts["NPU"] // max(sum(counts.values()), 1) / 10,
        "npu_cycles": round(float(summary["cycles_total"])),
        "npu_ms": float(f"{float(summary['inference_time']) * 1000:.4g}"),
        "sram_bytes": sram,
        "dram_bytes": _bytes(summary, "dram"),
        "flash_bytes": sum(_bytes(summary, area) for area in ("on_chip_flash", "off_chip_flash") if area not in areas),
    }
    say(f"{job.name}: Vela estimates " + ", ".join(f"{key} {value}" for key, value in metrics.items()))
    on_cpu = [row["label"] for row in layers if row["Target"] == "CPU"]
    if counts["CPU"]:
        metrics["npu_warning"] = (
            f"{counts['CPU']} of {sum(counts.values())} operators fall back to the CPU: {listing(on_cpu, 4)}. "
            "Vela counts them as free, so npu_ms and npu_cycles leave their time out."
        )
        warn(f"{job.name}: {metrics['npu_warning']}{_reasons(printed)}")
    shutil.copyfile(work / COMPILED, folder / COMPILED)
    costliest = _costliest(layers, str(settings.npu))
    write_json(folder / "panels.json", {"panels": [costliest] if costliest["rows"] else []})
    return {
        "system_config": settings.vela_system[0],
        "memory_mode": settings.vela_system[1],
        "memory_bytes": {area: _bytes(summary, area) for area in ("sram", "dram", "on_chip_flash", "off_chip_flash")},
        "cpu_operators": on_cpu,
        "metrics": {**metrics, "scored": "Vela's input"},
    }


def _write_config(own: Path | None, settings: LitertSettings, path: Path) -> None:
    """Vela reports a missing section with a traceback, and without the choices."""
    label, sections = str(own or "Vela's Arm/vela.ini"), configparser.ConfigParser()
    try:
        text = (own or files("ethosu") / "config_files/Arm/vela.ini").read_text(encoding="utf-8-sig")
        sections.read_string(text, label)
    except (UnicodeDecodeError, configparser.Error) as error:
        raise UserError(f"vela_config: {label} is not an .ini file in UTF-8: {' '.join(str(error).split())}") from None
    for kind, name in zip(("System_Config", "Memory_Mode"), settings.vela_system, strict=True):
        known = [section.partition(".")[2] for section in sections if section.startswith(f"{kind}.")]
        if name not in known:
            choices = suggest(name, known) or f" It has {listing(known, 16) or 'none'}."
            raise UserError(f"{kind.lower()}: {label} has no section [{kind}.{name}].{choices}")
    path.write_text(text, encoding="utf-8")


def _run(settings: LitertSettings, work: Path, log: Path) -> str:
    system, mode = settings.vela_system
    options = [
        f"--accelerator-config={settings.npu}",
        f"--config={(work / 'vela.ini').resolve()}",
        f"--system-config={system}",
        f"--memory-mode={mode}",
        f"--optimise={settings.optimise.title()}",
        *([f"--arena-cache-size={settings.memory_limit}"] if settings.memory_limit else []),
    ]
    command = [sys.executable, "-m", "ethosu.vela", MODEL, *options, "--verbose-performance", "--output-dir=."]
    result = subprocess.run(
        command, cwd=work, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
    )
    log.write_text(result.stdout, encoding="utf-8")
    if result.returncode or not (work / COMPILED).is_file():
        last = (result.stdout.strip().splitlines() or [f"it ended with the code {result.returncode}"])[-1]
        raise UserError(f"Vela cannot compile for {settings.npu} with {system} and {mode}: {_message_in(last)}")
    return result.stdout


def _message_in(line: str) -> str:
    return line.rpartition("Error: ")[2].rstrip("'\"")


def _table(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _bytes(summary: Row, area: str) -> int:
    return round(float(summary[f"{area}_memory_used"]) * 1024)


def _reasons(printed: str) -> str:
    reasons = dict.fromkeys(re.findall(r"^Reason: (.+)", printed, re.MULTILINE))
    return f" Vela's reasons: {listing(reasons, 3, '; ')}." if reasons else ""


def _costliest(layers: list[Row], npu: str) -> dict[str, Any]:
    rows = [(row["label"], float(row["Op Cycles"])) for row in layers]
    total = sum(cycles for _, cycles in rows) or 1
    costliest = sorted(rows, key=lambda row: -row[1])[:LAYERS_SHOWN]
    return {
        "title": "The costliest layers on the NPU",
        "note": f"Each layer's share of the cycles that Vela estimates for {npu}. No NPU was run.",
        "rows": [[name, cycles, f"{cycles / total:.1%}"] for name, cycles in costliest if cycles],
    }
