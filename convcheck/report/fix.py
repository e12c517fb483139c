"""Describes what `convcheck fix` found, with the edit that makes it permanent. Every report shows these lines."""

from __future__ import annotations

import json
import re
import shlex
import textwrap

from convcheck.core.results import CaseResult, Fix, KeptPlace

_MOST_QUOTED_LINES = 12
_HALF_CAST = re.compile(r"\.(half|bfloat16)\(\)")
_HALF_DTYPE = re.compile(r"\btorch\.(half|b?float16)\b")
_MODULE_EDIT = """\
from fnmatch import fnmatchcase

def keep_in_fp32(module):
    forward = module.float().forward
    def widen(x):
        return x.float() if torch.is_tensor(x) and x.is_floating_point() else x
    def forward_in_fp32(*args, **kwargs):
        with torch.autocast("{device}", enabled=False):
            return forward(*map(widen, args), **{{key: widen(x) for key, x in kwargs.items()}})
    module.forward = forward_in_fp32

for name, module in model.named_modules():
    if any(fnmatchcase(name or type(module).__name__, x) for x in {names}):
        keep_in_fp32(module)  # under FSDP2, also call fully_shard(module), with no mp_policy"""


def describe_fix(case: CaseResult) -> list[str]:
    if (fix := case.fix) is None:
        return []
    if fix.outcome == "not needed":
        return ["No fix is needed."]
    if fix.outcome == "not precision":
        return ["The check did not trace this fault to precision, so nothing was searched. Follow its finding above."]
    if fix.outcome == "not found":
        return ["No fix was found.", *_describe_changes(fix), fix.obstacle]
    if fix.outcome == "no gain":
        conclusion = f"To remove the finding, nearly all of the model must stay in fp32. So {case.precision} "
        conclusion += "has nothing to offer it" + ("." if case.failures else ", unless you accept that warning.")
        return [conclusion, *_describe_changes(fix), *_describe_cost(fix)]
    removed = [f"  {x.cause}: {x.seen or x.message}" for x in fix.findings]
    lines = ["The fix is proven: a full check passes with it. Without it, the check finds:", *removed, "The fix:"]
    return [*lines, *_describe_changes(fix), *_describe_cost(fix), *_describe_edits(case, fix)]


def _describe_changes(fix: Fix) -> list[str]:
    lines = [f"  {x}" for x in fix.settings]
    for kept in fix.places:
        lines.append(f"  Keep `{kept.place}` in fp32. {kept.figures}".rstrip())
        lines += _indent(kept.lines if len(kept.lines) <= _MOST_QUOTED_LINES else [kept.lines[0], "..."], 4)
    return lines


def _describe_cost(fix: Fix) -> list[str]:
    lines = ["The arithmetic ran as {} before, and as {} after.".format(*fix.ran_as)] if all(fix.ran_as) else []
    if fix.step_seconds:
        before, after = (f"{float(f'{1000 * x:.3g}'):,g} ms" for x in fix.step_seconds)
        caveat = " Keeping a place from outside slows every torch call, which the edit does not." if fix.places else ""
        lines.append(f"Under convcheck, a step took {before} before and {after} after.{caveat}")
    return lines


def _describe_edits(case: CaseResult, fix: Fix) -> list[str]:
    device, lines = case.environment.get("device", "cuda"), []
    for kept in (x for x in fix.places if ":" in x.place and x.lines):
        lines += [f"To make it permanent, replace {kept.place} with:", *_indent(edit_lines(kept, device), 2)]
    if modules := [x.place for x in fix.places if ":" not in x.place]:
        lines.append("To make it permanent, add this after `model` is built, and before it is wrapped or compiled:")
        lines += _indent(edit_modules(modules, device).splitlines(), 2)
    if modules and fix.is_transformers:
        names = list(dict.fromkeys(re.sub(r"^.*\*\.", "", x) for x in modules))
        lines.append("Transformers applies this list when it loads a model in fp16. It has no effect on autocast.")
        lines.append(f"  _keep_in_fp32_modules = {json.dumps(names)}")
    if fix.places:
        flags = shlex.join(word for place in case.keep_fp32 for word in ("--keep-fp32", place))
        lines += [f"To check it with no edit, pass {flags}, or give a suite this key:"]
        lines += [f"  keep_fp32: {json.dumps(case.keep_fp32)}"]
    return lines


def edit_modules(names: list[str], device: str) -> str:
    return _MODULE_EDIT.format(device=device, names=json.dumps(names))


def edit_lines(kept: KeptPlace, device: str) -> list[str]:
    """The source does not show which names are tensors or dtypes, so a comment leaves their casts to the user."""
    widened = [_HALF_DTYPE.sub("torch.float32", _HALF_CAST.sub(".float()", line)) for line in kept.lines]
    opening = f'with torch.autocast("{device}", enabled=False):  # also make its inputs, and any dtype, fp32'
    return [opening, *_indent(widened, 4)]


def _indent(lines: list[str], width: int) -> list[str]:
    return textwrap.indent(textwrap.dedent("\n".join(lines)), " " * width).splitlines()
