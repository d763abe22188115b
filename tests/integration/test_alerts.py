"""The alerts, run by promtool on series that the test writes."""

import json
import re

import yaml

from sandbox.install import programs
from sandbox.process import run
from tests.support.controller import CHART
from tests.support.prometheus import ALERTS, DASHBOARD
from tests.support.run import or_skip

OURS = 'namespace="llm", service="qwen"'
ALWAYS, RISING, FAST = "1x90", "0+10x90", "0+1000x90"  # a sample a minute
LEADER = {'tandem_operator_leader{job="tandem", pod="a"}': ALWAYS}


def condition(kind, status, values=ALWAYS, more=""):
    return {f'tandem_service_condition{{{OURS}, type="{kind}", status="{status}"{more}}}': values}


def requests(status, rest):
    name = "tandem_router_requests_total"
    return {f'{name}{{{OURS}, status="{status}"}}': RISING, f'{name}{{{OURS}, status="200"}}': rest}


def handoffs(outcome):
    return {f'tandem_sidecar_handoffs_total{{{OURS}, outcome="{outcome}"}}': RISING}


def not_resumed(values):
    return {f'tandem_router_streams_not_resumed_total{{{OURS}, cause="a"}}': values}


WENT_DOWN = condition("Available", "True", "1 1 stale") | condition("Available", "False", "_ _ 1x88")
# The series, a minute, and the alert that fires then.
CASES = [
    (WENT_DOWN, 5, "TandemServiceDown"),
    (WENT_DOWN, 3, None),
    (WENT_DOWN | condition("Ready", "True"), 30, None),
    (condition("Available", "False") | condition("Reconciling", "True"), 40, None),
    (condition("Reconciling", "True"), 61, "TandemServiceNotReady"),
    (
        condition("Stalled", "True", "1x5 stale", ', pod="a"')
        | condition("Stalled", "True", "_x6 1x9", ', pod="b"'),
        11,
        "TandemServiceStalled",
    ),
    (condition("KVTransfer", "False"), 11, "TandemKVTransferBroken"),
    (condition("KVTransfer", "Unknown"), 30, None),
    (handoffs("pull_failed"), 15, "TandemHandoffsFailing"),
    (handoffs("client_left"), 15, None),
    (requests(503, RISING), 15, "TandemRequestsFailing"),
    (requests(503, FAST), 15, None),
    (requests(499, RISING), 15, None),
    (not_resumed("_ _ 1x88"), 5, "TandemStreamsBroken"),
    (not_resumed("_ _ 1x88"), 40, None),
    (not_resumed("1x50 2x39"), 55, "TandemStreamsBroken"),
    (not_resumed("0x90"), 5, None),
    ({f'tandem_router_requests_total{{{OURS}, route="chat", status="401"}}': FAST}, 12, "TandemKeysRefused"),
    (
        {f'tandem_endpoint_requests_total{{{OURS}, route="chat", status="401"}}': FAST},
        12,
        "TandemKeysRefused",
    ),
    ({f'tandem_router_requests_total{{{OURS}, route="models", status="401"}}': FAST}, 12, None),
    (requests(401, RISING), 15, None),
    (requests(429, RISING), 15, "TandemServiceOverloaded"),
    ({f"tandem_sidecar_engine_stalled{{{OURS}}}": ALWAYS}, 6, "TandemEngineStalled"),
    ({f"tandem_sidecar_engine_restarts_total{{{OURS}}}": "0 0 1x88"}, 5, "TandemEngineRestarted"),
    ({f"tandem_sidecar_engine_restarts_total{{{OURS}}}": "0 0 1x88"}, 40, None),
    (dict.fromkeys(LEADER, "0x90"), 6, "TandemOperatorDown"),
    (dict.fromkeys(LEADER, "1 stale"), 7, "TandemOperatorDown"),
    ({'tandem_operator_leader{job="tandem", pod="b"}': "0x90"}, 30, None),
    (
        {"tandem_operator_failing_services": "0x90", "tandem_operator_failing_watches": ALWAYS},
        16,
        "TandemOperatorFailing",
    ),
]


def test_each_alert_fires_when_it_should_and_not_otherwise(tmp_path):
    with or_skip():
        promtool = programs.promtool()
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in (LEADER | given).items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": f"{minute}m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                }
            ],
        }
        for given, minute, alert in CASES
    ]
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))

    run(promtool, "check", "rules", ALERTS)
    run(promtool, "test", "rules", tmp_path / "tests.yaml")

    defined = set(re.findall(r"alert: (\w+)", ALERTS.read_text()))
    assert defined == {alert for _, _, alert in CASES if alert}
    assert defined == set(
        re.findall(r"`(Tandem\w+)`", (CHART.parents[1] / "docs/guides/monitoring.md").read_text())
    )


def test_the_chart_carries_the_alerts_and_the_dashboard_unchanged():
    values = "--set=image.repository=r,monitoring.alerts=true,monitoring.dashboard=true,monitoring.labels.a=b"
    text = run(programs.clients() / "helm", "template", CHART, values, "-s=templates/monitoring.yaml")

    objects = {each["kind"]: each for each in yaml.safe_load_all(text)}

    assert objects.keys() == {"PrometheusRule", "ConfigMap"}  # and no PodMonitor, without its API
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load(ALERTS.read_text())
    assert objects["PrometheusRule"]["metadata"]["labels"]["a"] == "b"
    assert json.loads(objects["ConfigMap"]["data"]["tandem.json"]) == json.loads(DASHBOARD.read_text())
