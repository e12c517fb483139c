"""The JSON Schema of a suite file. It accepts all that the reader accepts; the reader's own rules are stricter."""

from __future__ import annotations

from typing import Any

from convcheck.suite.schema import Case, SuiteFile


def json_schema() -> dict[str, Any]:
    schema, case = SuiteFile.model_json_schema(), Case.model_json_schema()
    known = schema["$defs"] | case.pop("$defs")
    axes = {key: {"anyOf": [one, {"type": "array", "items": one}]} for key, one in case["properties"].items()}
    matrix = {
        "description": "One case for each combination of the values.",
        "type": "object",
        "properties": axes | {"exclude": {"type": "array", "items": {"type": "object"}}},
        "additionalProperties": False,
    }
    case["properties"]["matrix"] = schema["properties"]["matrix"] = {"$ref": "#/$defs/Matrix"}
    case["anyOf"] = [{"required": case.pop("required")}, {"required": ["matrix"]}]
    schema["properties"]["cases"] = {"type": "array", "items": {"$ref": "#/$defs/Case"}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "convcheck suite",
        "description": "One reference, one baseline, and the cases that are judged against it.",
        "patternProperties": {r"^(x-|\.|\$)": {}},
        "$defs": known | {"Case": case, "Matrix": matrix},
    }
