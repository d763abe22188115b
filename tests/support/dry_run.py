"""Having a real API server judge objects without storing them."""

import json


def dry_run(kubectl, *objects, verb=("apply", "--server-side")):
    """The objects as the API server would store them."""
    listing = "\n".join(map(json.dumps, objects))  # kubectl would validate a List by itself
    output = kubectl(*verb, "--dry-run=server", "-o", "json", "-f", "-", stdin=listing)
    # apply prints a List, and create one object after another.
    printed = json.loads("[" + output.replace("\n}\n{", "\n},{") + "]")
    return [item for each in printed for item in each.get("items", [each])]
