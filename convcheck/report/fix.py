"""Describes what `convcheck fix` found, with the edit that makes it permanent. Every report shows these lines."""

from __future__ import annotations

import json
import re
import shlex
import textwrap

from convcheck.core.results import CaseResult, Fix

_MOST_QUOTED_LINES = 12
_IN_FP32 = '''\
class InFp32(torch.overrides.TorchFunctionMode):
    """Runs the torch calls of a block without autocast, and with fp32 in place of half precision."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        if name in ("__get__", "__getitem__"):  # attributes and indexing round nothing
            return func(*args)
        func = torch.Tensor.float if name in ("half", "bfloat16") else func
        wide, kwargs = self.widen(args), {key: self.widen(x) for key, x in (kwargs or {}).items()}
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            result = func(*wide, **kwargs)
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if is_in_place and args and torch.is_tensor(args[0]) and wide[0] is not args[0]:
            args[0].copy_(wide[0])
        return result

    def widen(self, x):
        if type(x) in (list, tuple):
            return type(x)(self.widen(item) for item in x)
        if torch.is_tensor(x):
            return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
        return torch.float32 if x is torch.float16 or x is torch.bfloat16 else x'''
"""The source does not show which of a line's names are tensors or dtypes, so the edit casts them when it runs."""
_FORWARD_IN_FP32 = """\
def forward_in_fp32(module, /, *args, **kwargs):
    with InFp32() as mode:
        args = [mode.widen(x) if torch.is_tensor(x) else x for x in args]
        return type(module).forward(module, *args, **kwargs)"""
_MODULE_EDIT = """\
import fnmatch, functools
for name, module in model.named_modules():
    if any(fnmatch.fnmatchcase(f"{{name or type(module).__name__}}.", f"{{x}}.*") for x in {names}):
        module.float().forward = functools.partial(forward_in_fp32, module)"""
"""Unlike a closure, a partial follows `copy.deepcopy(model)` to the copy's weights, and can be pickled."""


def describe_fix(case: CaseResult) -> list[str]:
    if (fix := case.fix) is None:
        return []
    if fix.outcome == "not needed":
        return ["No fix is needed."]
    if fix.outcome == "not precision":
        return ["The check did not trace this fault to precision, so nothing was searched. Follow its finding above."]
    if fix.outcome == "not found":
        return ["No fix was found.", *_describe_changes(fix), fix.obstacle, *_describe_rejected(fix)]
    if fix.outcome == "no gain":
        conclusion = f"To remove the finding, nearly all of the model must stay in fp32. So {case.precision} "
        conclusion += "has nothing to offer it" + ("." if case.failures else ", unless you accept that warning.")
        return [conclusion, *_describe_changes(fix), *_describe_cost(case, fix)]
    removed = [f"  {x.cause}: {x.seen or x.message}" for x in fix.findings]
    lines = ["The fix is proven: a full check passes with it. Without it, the check finds:", *removed, "The fix:"]
    lines += [*_describe_changes(fix), *_describe_rejected(fix), *_describe_cost(case, fix)]
    return [*lines, "convcheck has not changed your files.", *_describe_edits(case, fix)]


def _describe_rejected(fix: Fix) -> list[str]:
    return ["Also tried:", *(f"  {x}" for x in fix.rejected)] if fix.rejected else []


def _describe_changes(fix: Fix) -> list[str]:
    lines = [f"  {x}" for x in fix.settings]
    if fix.casts:
        lines.append("  These lines make the casts:")
        lines += [f"    {x.place}: {''.join(x.lines).strip()}" for x in fix.casts[:_MOST_QUOTED_LINES]]
        lines += ["    ..."] if len(fix.casts) > _MOST_QUOTED_LINES else []
    for kept in fix.places:
        subject = f"module `{kept.place}`" if kept.place[0].isdigit() and ":" not in kept.place else f"`{kept.place}`"
        lines.append(f"  Keep {subject} in fp32. {kept.figures or 'The check named it, and no trial measured it.'}")
        lines += _indent(kept.lines if len(kept.lines) <= _MOST_QUOTED_LINES else [kept.lines[0], "..."], 4)
    return lines


def _describe_cost(case: CaseResult, fix: Fix) -> list[str]:
    work, lines = "matmuls" if case.has_matmuls else "operators", []
    if len(set(fix.ran_as)) == 1 and fix.ran_as[0]:
        lines.append(f"The {work} ran as {fix.ran_as[0]}, both before and after.")
    elif shares := [f"as {x} {when}" for x, when in zip(fix.ran_as, ("before", "after"), strict=False) if x]:
        lines.append(f"The {work} ran {', and '.join(shares)}.")
    if fix.step_seconds:
        before, after = (f"{float(f'{1000 * x:.3g}'):,g} ms" for x in fix.step_seconds)
        overhead = ", which is much larger when it runs code in fp32 from outside" if fix.places else ""
        lines.append(f"A step took {before} before and {after} after. Both include convcheck's overhead{overhead}.")
    return lines


def _describe_edits(case: CaseResult, fix: Fix) -> list[str]:
    if not fix.places:
        return []
    modules = [x.place for x in fix.places if ":" not in x.place]
    lines = [
        "To make it permanent, run that code under `torch.autocast(device_type, enabled=False)`, with its inputs and "
        "weights in fp32. The following edit does that, whatever the code contains."
    ]
    blocks = {x.block: x.block_lines for x in fix.places if x.block_lines}
    # The last lines come first, and the definitions last, so that no edit moves the lines of the next.
    for block in sorted(blocks, key=lambda x: -int(re.split("[:-]", x)[-1])):
        lines += [f"Replace {block} with:", *_indent(edit_lines(blocks[block]), 2)]
    if modules:
        lines.append("Add this after `model` is built, and before it is wrapped or compiled:")
        lines += _indent(edit_modules(modules).splitlines(), 2)
        lines.append("Leave those modules out of any `model.half()`, and out of FSDP2's `mp_policy`.")
    if fix.mixed_calls:
        lines.append("The fp32 results then meet half-precision tensors in these calls, so add these casts too:")
        lines += [f"  {x}" for x in fix.mixed_calls]
    lines += ["Add this after your imports:", *_indent(write_definitions(modules).splitlines(), 2)]
    lines.append("The proof did not use this edit, so run `convcheck check` again after you paste it.")
    if modules and fix.is_transformers:
        names = list(dict.fromkeys(re.sub(r"^.*\*\.", "", x) for x in modules))
        lines.append(
            f"If `from_pretrained` loads the weights in {case.precision}, add these names to this list of the model's "
            "class. The list has no effect on autocast, which needs the edit above."
        )
        strict = "" if case.precision == "fp16" else "_strict"  # Transformers applies the plain list only to fp16
        lines.append(f"  _keep_in_fp32_modules{strict} = {json.dumps(names)}")
    flags = shlex.join(word for place in case.keep_fp32 for word in ("--keep-fp32", place))
    lines.append(f"To check it with no edit, pass {flags}, or give the case this key in its suite:")
    return [*lines, f"  keep_fp32: {json.dumps(case.keep_fp32)}"]


def write_definitions(modules: list[str]) -> str:
    return f"{_IN_FP32}\n\n{_FORWARD_IN_FP32}" if modules else _IN_FP32


def edit_modules(names: list[str]) -> str:
    return _MODULE_EDIT.format(names=json.dumps(names))


def edit_lines(lines: list[str]) -> list[str]:
    return ["with InFp32():", *_indent(lines, 4)]


def _indent(lines: list[str], width: int) -> list[str]:
    return textwrap.indent(textwrap.dedent("\n".join(lines)), " " * width).splitlines()
