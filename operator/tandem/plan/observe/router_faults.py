"""What routers report of themselves and of the engines that they have ejected."""

from collections.abc import Iterator

from tandem.kube.objects import Object, name_of
from tandem.plan.observe import reasons
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.routers import RouterReports
from tandem.plan.observe.snapshot import Snapshot
from tandem.render.api_keys import secret_of_spec

_KEY_FORMAT = "write one key a line, or `name: key`; a line that begins with # is a comment"
_DNS_FIX = "check cluster DNS, and that no NetworkPolicy keeps the routers from port 53"


def ejected(pod: Object, reports: RouterReports) -> Finding | None:
    name = name_of(pod)
    if not (cause := reports.ejection(name)):
        return None
    headline = f"{name}: engine is ejected, since it fails requests that another serves"
    fix = (
        f"routers keep trying it; see kubectl logs -n {pod['metadata']['namespace']} {name}, "
        "and delete the pod if it does not recover"
    )
    return Finding(Level.TROUBLE, reasons.ENGINE_EJECTED, headline, cause, fix, fix_needs_pod=True)


def unready_for_dns(pod: Object, reports: RouterReports) -> Finding | None:
    router = reports.unready.get(name_of(pod))
    if not (router and router.dns_error):
        return None
    headline = f"{name_of(pod)}: not ready, since it cannot look up the engines"
    return Finding(Level.TROUBLE, reasons.DNS_FAILING, headline, router.dns_error, _DNS_FIX)


def no_usable_key(snapshot: Snapshot) -> Finding | None:
    if not (snapshot.reports.lacks_keys and (secret := _secret(snapshot))):
        return None
    headline = f"{secret} holds no usable key, so clients get 401"
    return Finding(Level.STUCK, reasons.NO_API_KEY, headline, fix=_KEY_FORMAT)


def router_warnings(snapshot: Snapshot) -> Iterator[Finding]:
    routers = snapshot.reports.routers
    if cause := next((router.dns_error for router in routers if router.dns_error), ""):
        headline = "routers serve with the engines that they know, but cannot look up new ones"
        yield Finding(Level.TROUBLE, reasons.DNS_FAILING, headline, cause, _DNS_FIX)
    counts = [router.keys for router in routers if router.keys]
    if not (counts and (secret := _secret(snapshot))):
        return
    if short := max(count.short for count in counts):
        headline = f"{secret} has keys of under 16 characters, which can be guessed"
        fix = "make one with openssl rand -hex 24"
        yield Finding(Level.TROUBLE, reasons.SHORT_API_KEY, headline, str(short), fix)
    if ignored := max(count.ignored for count in counts):
        headline = f"{secret} has lines that are ignored, since they are no key, or an earlier name's"
        numbers = max(count.ignored_lines for count in counts)
        which = ", ".join(f"line {number}" for number in numbers) + (
            " and more" if ignored > len(numbers) else ""
        )
        yield Finding(
            Level.TROUBLE, reasons.API_KEY_IGNORED, headline, which if numbers else str(ignored), _KEY_FORMAT
        )
    if keyless := min(count.keyless for count in counts):
        headline = f"spec.tenants: some have no key in {secret.partition(': ')[2]}"
        fix = "correct the name, or add a line `NAME: KEY`"
        yield Finding(Level.TROUBLE, reasons.TENANT_WITHOUT_KEY, headline, ", ".join(keyless), fix)


def _secret(snapshot: Snapshot) -> str:
    if not snapshot.accepted:
        return "spec.expose.apiKeySecret: the routers' Secret"
    secret = secret_of_spec(snapshot.accepted)
    return f"spec.expose.apiKeySecret: Secret {secret.name} ({secret.key})" if secret else ""
