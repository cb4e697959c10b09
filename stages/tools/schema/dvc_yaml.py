"""`python -m stages.tools.schema.dvc_yaml` prints dvc.yaml, from the stages that the targets declare."""

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace

from stages.config.jobs import MODEL_STAGES, REPORT
from stages.config.params import target_class
from stages.export.declaration import EXPORT, EXPORT_SECTION
from stages.lib.declare.plugins import target_names
from stages.lib.declare.stage import Stage

TEMPLATE = "stages/report/bars.vega.json"
_HEADER = """\
# Generated, and the same in every edgekiln project. Edit params.yaml, not this file.
#
# `configure` resolves params.yaml into one small job file for each stage, so a stage reruns only when its own settings
# change. A job file also holds the hashes of the code and the toolchains that the stage runs, which is how it depends
# on them. Names stay out of the commands, which a shell runs: `edgekiln run` reads them from DVC_STAGE.
"""
# A link to artifacts/ that `guard` makes. Through it `report` reruns when an artifact's bytes are damaged.
_ARTIFACT_BYTES = ".edgekiln/watch/bytes.link"
_GUARD = """\
  # The folders that `guard` looks into.
  folders:
    cmd: edgekiln run guard
    outs:
{markers}
  # It runs when an output folder holds a file that no stage wrote, and moves that to set-aside/.
  guard:
    cmd: edgekiln run guard
    deps: [artifacts/.guarded]
    outs:
      - build/.guarded
{links}"""
_CONFIGURE = """\
  configure:
    cmd: edgekiln run configure
    deps: [build/.guarded, docker, stages]
    params:
      - params.yaml:
    outs: [build/config, build/results/_index.json]
"""


def dvc_yaml() -> str:
    blocks = [_guard(), _CONFIGURE, *(_for_each(stage, "models", "${key}") for stage in MODEL_STAGES)]
    for section in target_names():
        blocks += [_for_each(stage, section, "${item.model}") for stage in target_class(section).stages]
    blocks.append(_for_each(EXPORT, EXPORT_SECTION, ""))
    report = replace(REPORT, inputs=[*REPORT.inputs, _ARTIFACT_BYTES])
    blocks.append(f"  {REPORT.name}:\n" + _definition(report, f"build/config/{REPORT.name}.json", "", 4))
    optional = "".join(f"  - {section}: {{}}\n" for section in (*target_names(), EXPORT_SECTION))
    return f"{_HEADER}\n# These sections may be left out of params.yaml.\nvars:\n{optional}\nstages:\n" + "\n".join(
        blocks
    )


def _guard() -> str:
    """DVC cannot read a link that leads nowhere, so an earlier stage, or a pull, makes each folder."""

    def parts(stages: Iterable[Stage]) -> set[str]:
        return {path.split("/")[1] for stage in stages for path in stage.outputs if path.startswith("build/")}

    always = {"config", "models", "results"}
    optional = (
        parts([EXPORT, *(stage for section in target_names() for stage in target_class(section).stages)]) - always
    )
    links = ["artifacts.link", *(f"build.link/{part}" for part in sorted(always | optional))]
    marked = ["artifacts", *(f"build/{part}" for part in sorted(optional))]
    return _GUARD.format(
        markers="".join(f"      - {folder}/.guarded\n" for folder in marked),
        links="".join(f"      - .edgekiln/watch/{link}: {{cache: false, persist: true}}\n" for link in links),
    )


def _for_each(stage: Stage, section: str, model: str) -> str:
    definition = _definition(stage, f"build/config/{stage.name}/{{name}}.json", model, 6)
    return f"  {stage.name}:\n    foreach: ${{{section}}}\n    do:\n{definition}"


def _definition(stage: Stage, job_file: str, model: str, indent: int) -> str:
    def listed(key: str, entries: list[tuple[str, str]]) -> Iterator[str]:
        if entries:
            yield f"{key}:\n"
        for path, options in entries:
            yield f"  - {path.format(name='${key}', model=model)}{options}\n"

    plots = [(plot.path, f": {{cache: false, template: {TEMPLATE}, x: {plot.x}, y: {plot.y}}}") for plot in stage.plots]
    lines = [
        f"cmd: edgekiln run {stage.name}\n",
        *listed("deps", [(path, "") for path in (job_file, *stage.inputs)]),
        *listed("outs", [(path, "") for path in stage.outputs]),
        *listed("metrics", [(path, ": {cache: false}") for path in stage.metrics]),
        *listed("plots", plots),
    ]
    return textwrap.indent("".join(lines), " " * indent)


if __name__ == "__main__":
    print(dvc_yaml(), end="")
