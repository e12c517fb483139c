"""What to tell the user of a run that is slow to take its first step."""

from __future__ import annotations

from pathlib import Path

from convcheck.core.ci_commands import defused
from convcheck.runner.job import Job, log_file
from convcheck.runner.stored_logs import masked_log
from convcheck.sandbox.mailbox import Mailbox
from convcheck.trace import writer

PATIENCE = 15.0


def account(job: Job, folder: Path, mailbox: Mailbox) -> str | None:
    """None if it has taken a step."""
    trace = writer.trace_file(folder, 0)
    if trace.exists() and b'{"kind":"step"' in trace.read_bytes():
        return None
    lines = [f"The program has taken no optimizer step in {PATIENCE:g} s."]
    # A launcher is waiting too, but it started before the process that it waits for.
    places = sorted(mailbox.folder.glob(mailbox.place("*").name), key=lambda file: (len(file.name), file.name))
    if places and (place := places[-1].read_text(encoding="utf-8")):
        lines[0] += f" It is at {job.secrets.hidden_in_prose(place)}."
    log = log_file(mailbox.folder, 0)
    if log.exists() and (output := masked_log(log, job.secrets).strip()):
        lines.append(f"Its last output was: {output.splitlines()[-1][-200:]}")
    lines.append(f"Its log is {log} while it runs, and {log_file(folder, 0)} afterwards.")
    lines.append(f"The limit for one run is {job.timeout:g} s. Set it with --timeout, or `timeout:` in a suite.")
    return defused("\n  ".join(lines))
