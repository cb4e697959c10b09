"""The page as a whole."""

from collections import Counter
from pathlib import Path

from stages.lib.declare.errors import listing
from stages.lib.step.console import say
from stages.lib.step.job import Job
from stages.report import gallery, overview
from stages.report.artifact import artifact
from stages.report.markup import Html, counted, tag
from stages.report.results import Model, load_models
from stages.report.settings import ReportSettings

# Nothing may run or load, whatever a name holds.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
MOST_OPENED = 3


def main(job: Job) -> None:
    """A failed verdict fails no stage, or `dvc exp run` would throw the experiment away."""
    settings = ReportSettings.of(job)
    models, asked = load_models(settings, job.stale, job.bases), settings.page.images
    for name, with_images in (("index", asked is not False), ("shared", asked is True)):
        job.out_file(f"report/{name}.html").write_bytes(page(models, with_images).encode(errors="replace"))
    say("The report is report/index.html.")


def page(models: list[Model], with_images: bool) -> str:
    title = listing((model.name for model in models), 3) or "No targets"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("title", f"{title} · edgekiln report"),
        tag("style", Html(Path(__file__).with_name("style.css").read_text(encoding="utf-8"))),
    )
    body = tag(
        "body",
        _header(models),
        tag("main", overview.across_models(models), (_model(model, with_images) for model in models)),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _header(models: list[Model]) -> Html:
    targets = [target for model in models for target in model.targets]
    gates = [gate for target in targets for gate in target.judged]
    failing, failed_gates = sum(not target.verdict.passed for target in targets), sum(not gate.passed for gate in gates)
    unbuilt = sum(target.verdict.passed and not target.metrics for target in targets)
    pills = []
    if failing:
        pills.append(tag("span.pill.fail", f"{failing} of {counted(len(targets), 'artifact')} failed"))
        faults = Counter(fault for target in targets for fault in target.faults)
        pills += [tag("span.pill.fail", f"{fault}: {count}") for fault, count in faults.items()]
    elif len(targets) > unbuilt:
        pills.append(tag("span.pill.pass", f"{counted(len(targets) - unbuilt, 'artifact')} passed"))
    if failed_gates:
        pills.append(tag("span.pill.fail", f"{failed_gates} of {counted(len(gates), 'gate')} failed"))
    elif gates and not failing:
        pills.append(tag("span.pill.pass", f"{counted(len(gates), 'gate')} passed"))
    if unbuilt:
        pills.append(tag("span.pill", f"not built: {unbuilt}"))
    summary = f"{counted(len(targets), 'artifact')} of {counted(len(models), 'model')}, each against its float source"
    links = (tag("a", model.name, href=f"#model-{model.name}") for model in models)
    return tag(
        "header",
        tag(
            "div",
            tag("h1", tag("span", "edgekiln"), " report"),
            tag("p.note", summary if targets else "params.yaml has no targets yet."),
        ),
        tag("div", pills),
        tag("nav", links) if len(models) > 1 else None,
    )


def _model(model: Model, with_images: bool) -> Html:
    details = model.fullest.details
    facts = [model.task_type, model.source.get("path")]
    if details:
        noun = "synthetic sample" if details["synthetic"] else "holdout sample"
        facts.append(
            counted(details["samples"], noun)
            + (f", {details['labelled']:,} labelled" if details["labelled"] else ", no labels")
        )
    few, inputs = len(model.targets) <= MOST_OPENED, gallery.inputs(model) if with_images else None
    return tag(
        "section",
        tag("h2", model.name),
        tag("p.note", " · ".join(filter(None, facts))),
        tag(
            "div.card",
            overview.comparison(model),
            overview.alerts(each for target in model.targets for each in target.verdict.findings),
            tag("div.panels", overview.trade_offs(model), overview.devices(model), overview.gates(model), inputs),
        ),
        (
            artifact(target, model.metrics.values(), few or not target.verdict.passed, with_images)
            for target in model.targets
        ),
        id=f"model-{model.name}",
    )
