"""What the terminal and the page both say of a lint run."""

from tdtools import notch, wording
from tdtools.linting.reports import FindingGroup
from tdtools.linting.rules import SEVERITIES
from tdtools.linting.run import LintRun

_MOST_NAMES = 3


def place_text(group: FindingGroup) -> str:
    """Return where a group's findings are: their tasks, procedures and layers."""
    findings = group.findings
    tasks = list(dict.fromkeys(finding.task for finding in findings if finding.task is not None))
    if not tasks:
        return "the whole program"
    text = wording.tasks(tasks)
    if names := list(dict.fromkeys(each.procedure for each in findings if each.procedure)):
        few = len(names) <= _MOST_NAMES
        text += f" in {wording.listing(names) if few else wording.count(len(names), 'procedure')}"
    return text + wording.layers(layer for finding in findings for layer in finding.layers)


def share_text(part: float, whole: float) -> str:
    share = part / whole if whole else 0
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def totals_text(run: LintRun) -> str:
    if not run.read_count:
        return "Nothing could be checked."
    counts = [
        wording.count(run.counts[each], each) for each in SEVERITIES[::-1] if run.counts[each]
    ]
    scope = f"{wording.count(run.task_count, 'task')} of {wording.count(run.read_count, 'file')}"
    if run.incomplete_count:
        files = wording.count(run.incomplete_count, "file")
        found = wording.listing(counts) or "Nothing else was found"
        text = f"Incomplete: {files} could not be checked in full. {found} in {scope}."
    else:
        text = f"{wording.listing(counts) or 'No findings'} in {scope}."
    if run.partly_checked:
        text += (
            f" {wording.count(run.partly_checked, 'task')} could not be fully checked, as a"
            " validity rule stays silent where it cannot know."
        )
    return text


def chip_text(run: LintRun) -> str:
    """Return what is known of the chosen chip, or of all chips if the notch was met, or ""."""
    if run.settings.chip:
        return run.settings.profile.summary
    if not any(report.findings and report.is_exposed for report in run.reports):
        return ""
    chips = [each.title for each in notch.PROFILES.values() if each.verdict == "affected"]
    return (
        f"The {wording.listing(chips)} are known to be affected by the notch. Pass --chip to say"
        " which you run on; `tdtools explain chips` lists them."
    )
