"""`convcheck schema`."""

import json


def schema() -> None:
    """Print the JSON Schema of suite files, for editors."""
    from convcheck.suite.schema import json_schema

    print(json.dumps(json_schema(), indent=1))
