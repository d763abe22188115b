"""Writes tandem/api/pod_schema.json from the Kubernetes client: `python -m tests.support.pod_schema`."""

import json
import re
from pathlib import Path

from kubernetes.client import models

FILE = Path(__file__).parents[2] / "operator/tandem/api/pod_schema.json"
# The client calls these strings, though the API server also takes numbers for them.
QUANTITIES = {"limits", "requests", "overhead", "sizeLimit", "divisor"}


def generate():
    table, pending = {}, ["V1PodSpec"]

    def short(name):
        return re.sub("^(Core)?V1", "", name)

    def kind(text, field):
        if inner := re.fullmatch(r"List\[(.*)\]", text):
            return "[]" + kind(inner[1], field)
        if inner := re.fullmatch(r"Dict\[str, (.*)\]", text):
            return "{}" + kind(inner[1], field)
        if text == "str":
            return "quantity" if field in QUANTITIES else text
        if text in ("int", "bool"):
            return text
        if hasattr(models, text):
            pending.append(text)
            return short(text)
        return "port" if field == "port" else "any"

    while pending:
        name = pending.pop()
        if short(name) not in table:
            model = getattr(models, name)
            fields = {model.attribute_map[key]: text for key, text in model.openapi_types.items()}
            table[short(name)] = {field: kind(text, field) for field, text in fields.items()}
    return dict(sorted(table.items()))


if __name__ == "__main__":
    rows = (f"{json.dumps(name)}: {json.dumps(fields)}" for name, fields in generate().items())
    FILE.write_text("{\n" + ",\n".join(rows) + "\n}\n")
