"""Having a real API server judge objects without storing them."""

import json


def dry_run(kubectl, *objects):
    """The objects as the API server would store them."""
    listing = "\n".join(map(json.dumps, objects))  # kubectl would validate a List by itself
    output = kubectl("apply", "--server-side", "--dry-run=server", "-o", "json", "-f", "-", stdin=listing)
    stored = json.loads(output)
    return stored.get("items", [stored])
