"""Records a service's replicas against its load, and draws them."""

import contextlib
import threading
import time


@contextlib.contextmanager
def recording(service, clients):
    """Yields a list that gains (seconds, clients, status) twice a second. `clients` is a function."""
    samples, stop, began = [], threading.Event(), time.monotonic()

    def record():
        samples.append((time.monotonic() - began, clients(), service.status))

    def keep_recording():
        while not stop.wait(0.5):
            record()

    thread = threading.Thread(target=keep_recording)
    record()
    thread.start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()
        record()


def plot(samples, title, file):
    from matplotlib.figure import Figure  # slow, and only a run that is asked for the plot needs it

    figure = Figure(figsize=(8, 4), layout="constrained")
    load, pools = figure.subplots(2, sharex=True)
    seconds, clients, statuses = zip(*samples, strict=True)
    load.fill_between(seconds, clients, step="post", color="0.75")
    load.set(title=title, ylabel="streaming clients", yticks=sorted(set(clients)))
    for role, key, style in (
        ("decode", "desired", "C0:"),
        ("decode", "ready", "C0-"),
        ("prefill", "ready", "C1--"),
    ):
        pools.step(
            seconds, [each[role][key] for each in statuses], style, where="post", label=f"{role} {key}"
        )
    pools.set(xlabel="seconds", ylabel="replicas", yticks=range(4))
    pools.legend(loc="upper right")
    figure.savefig(file, dpi=100)
