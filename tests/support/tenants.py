"""Named keys for a rig, and what its routers have counted."""

import json

from tests.support.dataplane import until


def key_of(tenant):
    return {"authorization": f"Bearer key-of-{tenant}"}


def give_keys(rig, *tenants):
    """To every part that it has so far."""
    file = rig.folder / "api-keys"
    rig.replace(file, "".join(f"{name}: key-of-{name}\n" for name in tenants))
    for part in (*rig.sidecars, *rig.routers):
        part.argv += ["--api-keys", file]
    return file


def counted(routers, **labels):
    """Prompt, cached and completion tokens."""
    return tuple(
        sum(router.metric("tandem_router_tokens_total", kind=kind, **labels) for router in routers)
        for kind in ("prompt", "cached", "completion")
    )


def access_line(router, request_id):
    def lines():
        whole = router.log().split("\n")[:-1]
        return [json.loads(line) for line in whole if f'"requestId":"{request_id}"' in line]

    (line,) = until(lines, "the access line")
    return line


def told(answer):
    """The prompt and completion tokens that a client was told, on any route."""
    texts = [line[5:] for line in answer.text.splitlines() if line.startswith("data: {")] or [answer.text]
    usage = {}
    for event in map(json.loads, texts):
        usage |= (event.get("response") or event.get("message") or event).get("usage") or {}
    inputs = sum(count or 0 for name, count in usage.items() if name.endswith("input_tokens"))
    return usage.get("prompt_tokens", inputs), usage.get("completion_tokens", usage.get("output_tokens", 0))


def mixed_run(router, model, headers):
    """Every route, streamed and whole. Returns the totals that a client was told, or would have been."""
    question = [{"role": "user", "content": "Count from one to twenty."}]
    bodies = {
        "/v1/completions": {"prompt": "One, two, three,", "max_tokens": 7},
        "/v1/chat/completions": {"messages": question, "max_tokens": 6},
        "/v1/messages": {"messages": question, "max_tokens": 5},
        "/v1/responses": {"input": "Count from one to twenty.", "max_output_tokens": 4},
    }
    counts = []
    for path, body in bodies.items():
        for extra in ({}, {"stream": True}):
            answer = router.post(body | extra | {"model": model, "temperature": 0}, path, headers)
            assert answer.status_code == 200, answer.text
            # A stream that asks for no usage takes what the same request has just taken.
            counts.append(told(answer) if all(told(answer)) else counts[-1])
    asking = {"stream": True, "stream_options": {"include_usage": True}, "model": model}
    counts.append(told(router.post(bodies["/v1/chat/completions"] | asking, "/v1/chat/completions", headers)))
    assert all(prompt and completion for prompt, completion in counts)
    return tuple(map(sum, zip(*counts, strict=True)))
