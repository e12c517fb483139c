"""The JSON Schema of a suite file. It accepts all that the reader accepts; the reader's own rules are stricter."""

from __future__ import annotations

from typing import Any

from convcheck.suite.schema import Case, SuiteFile


def json_schema() -> dict[str, Any]:
    schema, case = SuiteFile.model_json_schema(), Case.model_json_schema()
    known = schema["$defs"] | case.pop("$defs")
    for section in (schema, case, *known.values()):
        for key, one in section["properties"].items():
            if key not in section.get("required", ()):
                section["properties"][key] = _or_empty(one)
    axes = {key: _or_list(one) for key, one in case["properties"].items()}
    matrix = {
        "description": "One case for each combination of the values.",
        "type": ["object", "null"],
        "properties": axes | {"exclude": {"type": ["array", "null"], "items": {"type": "object"}}},
        "additionalProperties": False,
    }
    case["properties"]["matrix"] = schema["properties"]["matrix"] = {"$ref": "#/$defs/Matrix"}
    case["anyOf"] = [{"required": case.pop("required")}, {"required": ["matrix"]}]
    schema["properties"]["cases"] = {"type": ["array", "null"], "items": {"$ref": "#/$defs/Case"}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "convcheck suite",
        "description": "One reference, one baseline, and the cases that are judged against it.",
        "patternProperties": {r"^(x-|\.|\$)": {}},
        "$defs": known | {"Case": case, "Matrix": matrix},
    }


def _or_empty(one: dict[str, Any]) -> dict[str, Any]:
    """A key without a value has its default."""
    notes = {key: one[key] for key in ("description", "default") if key in one}
    kinds = one.get("anyOf") or [{key: value for key, value in one.items() if key not in (*notes, "title")}]
    return notes | {"anyOf": [*(kind for kind in kinds if kind != {"type": "null"}), {"type": "null"}]}


def _or_list(one: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [one, {"type": "array", "items": one}]}
