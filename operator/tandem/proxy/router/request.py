"""What a router's stages know of a request."""

from tandem.engines.route import Route
from tandem.proxy.pod import Pod
from tandem.proxy.prompt.hashes import Prompt
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.request import Request
from tandem.proxy.router.ejection import Suspicion
from tandem.proxy.router.journal import Journal


class RouterRequest(Request):
    def __init__(self, exchange: Exchange, route: Route) -> None:
        super().__init__(exchange.id, route, exchange.path, exchange.headers, exchange.arrived)
        # From parsing.
        self.prompt: Prompt | None = None
        self.model = ""  # the name in the body, where the router may have to change it
        self.adapter = ""  # the one that it names, if the service has it
        self.adapter_version = ""  # the one that its body names now
        self.answer_limit = 0  # tokens. It is read only where there are tenants
        self.may_lack_usage = False  # it asks for a stream that tells its usage only if asked
        self.has_stream_options = False
        self.hides_usage = False  # we have asked for it, and the client did not
        self.response_id = b""  # of the stored response that it needs
        # From a canary.
        self.side = ""  # see views.py
        self.given_side = ""  # the one that it counts for, if both could have had it
        self.canary_status = 0  # with which the canary failed it, before it went to the stable side
        # From scheduling and retries.
        self.holder: Pod | None = None  # the one decode pod that can serve it
        self.excluded: list[Pod] = []  # the decode pods that it is not sent to again
        self.skip_prefill = False
        self.is_metered = False  # its prompt is counted as traffic, which a retry must not repeat
        self.was_held = False  # it has waited for a first pod, so a full queue does not turn it away
        self.suspicion: Suspicion | None = None  # of a pod that failed it, until its retry has ended
        # From passing on a recorded stream.
        self.journal: Journal | None = None
        self.failed_continuations = 0  # since its last break
        # From its answer.
        self.queue_seconds = self.prefill_seconds = self.transfer_seconds = 0.0
        self.prefill_pod = ""
        self.span: object = None  # OpenTelemetry's
