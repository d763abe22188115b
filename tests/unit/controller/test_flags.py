import pytest

from tandem.cli import main


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--namespace=a,b"], "one name to a flag"),
        (["--namespace=team-*"], "no namespace's name"),
        (["--namespace="], "no namespace's name"),  # an unset variable must not mean every namespace
        (["--lease-name=x"], "add --leader-elect"),
        (["--leader-elect", "--lease-name=A/b"], "no object's name"),
        (["--leader-elect", "--lease-duration=15"], "such as 15s"),
        (["--leader-elect", "--lease-duration=2500ms"], "whole seconds"),
        (["--metrics-port=70000"], "from 1 to 65535"),
        (["--metrics-port=80", "--health-port=80"], "give each its own"),
    ],
)
def test_a_wrong_flag_is_refused_with_its_fix(flags, advice, capsys, tmp_path):
    try:
        code = main(["operator", "--image=x", f"--kubeconfig={tmp_path}/none", *flags])
    except SystemExit as stop:
        code = stop.code

    assert code == 2
    assert advice in capsys.readouterr().err
