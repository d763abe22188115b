"""Every YAML block of the manual is a valid InferenceService, or valid keys of one's `spec` or `status`.

A block that is neither, such as Helm values, begins with a comment that names its file: `# values.yaml`.
"""

import re
import subprocess
import sys

import pytest
import yaml

from tandem.api import names
from tandem.api.status import Status
from tandem.plan.observe import reasons
from tandem.validate.check import check
from tandem.validate.endpoint import check_endpoint
from tests.support.rendering import ROOT, manifest

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
HERE_DOCUMENT = re.compile(r"<<-? ?'?(\w+)'?[^\n]*\n(.*?)^\1$", re.MULTILINE | re.DOTALL)
OTHER_FILE = re.compile(r"# [-\w/]+\.yaml\n")
# What a fragment may take for granted. It need suit only one of them.
CONTEXTS = ({}, {"prefill": {}})


def blocks(page):
    for found in FENCE.finditer(page):
        line, (language, body) = page.count("\n", 0, found.start()) + 1, found.groups()
        if language in ("yaml", "yml"):
            yield line, body
        else:
            yield from ((line, text) for _, text in HERE_DOCUMENT.findall(body) if names.KIND in text)


def faults(text):
    found = []
    for document in yaml.safe_load_all(text):
        if document.get("kind") == names.ENDPOINT_KIND:
            found += check_endpoint(document)[1]
        elif document.get("kind") == names.KIND or names.GROUP in document.get("apiVersion", ""):
            found += check(document).errors
        elif "kind" not in document and not OTHER_FILE.match(text):
            Status.model_validate(document.pop("status", {}))
            spec = document.pop("spec", {}) | document
            model = manifest()["spec"]["model"] | spec.get("model", {})
            tries = (check(manifest(**context | spec | {"model": model})).errors for context in CONTEXTS)
            found += min(tries, key=len)
    return [str(fault) for fault in found]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=f"{page.relative_to(ROOT)}:{line}")
        for page in PAGES
        for line, text in blocks(page.read_text())
    ],
)
def test_a_block_of_the_manual_is_valid(text):
    assert faults(text) == []


@pytest.mark.parametrize(
    "page",
    [
        "```yaml\ndecode: {replica: 2}\n```",
        "```yaml\nspec: {decode: {replica: 2}}\n```",
        "- A step:\n  ```yaml\n  engine: {args: [--port=1]}\n  ```",
        f"```yaml\n{yaml.safe_dump(manifest(gpus=1))}```",
        f"```sh\nkubectl apply -f - <<'EOF'\n{yaml.safe_dump(manifest(gpus=1))}EOF\n```",
    ],
)
def test_a_fault_is_found_wherever_a_page_can_hold_one(page):
    ((_, text),) = blocks(page)

    assert len(faults(text)) == 1


def test_every_reason_has_a_row_in_the_manual():
    pages = "".join(
        (ROOT / "docs" / name).read_text() for name in ("troubleshooting.md", "reference/status.md")
    )
    every = [value for name, value in vars(reasons).items() if name.isupper()]

    assert len(every) > 50
    assert [reason for reason in every if f"`{reason}`" not in pages] == []


def test_the_manuals_import_prints_what_it_shows():
    command, shown = re.search(
        r"\$ echo (.*?) \|.*?\n(.*?)```", (ROOT / "docs/guides/moving-in.md").read_text(), re.S
    ).groups()
    argv = [sys.executable, "-m", "tandem", "import", "-f", "-"]

    done = subprocess.run(argv, input=command, capture_output=True, text=True, check=True)

    assert done.stdout + done.stderr == shown


def links(page):
    prose = FENCE.sub("", page.read_text())
    return [each.partition("#")[::2] for each in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in each]


def sections(page):
    """Each heading's anchor, with the text from there to the next heading of its level or above."""
    text, found = FENCE.sub("", page.read_text()), {}
    for heading in re.finditer(r"^(#+) (.*)", text, re.MULTILINE):
        rest = re.split(rf"^#{{1,{len(heading[1])}}} ", text[heading.end() :], maxsplit=1, flags=re.MULTILINE)
        found.setdefault(re.sub(r"[^\w\- ]", "", heading[2].lower()).replace(" ", "-"), rest[0])
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links(page)]

    assert [
        each for each in targets if not each[0].exists() or (each[1] and each[1] not in sections(each[0]))
    ] == []


def test_the_index_lists_every_page():
    listed = {(ROOT / "docs" / path).resolve() for path, _ in links(ROOT / "docs/README.md")}

    assert {page.resolve() for page in PAGES if page.name != "README.md"} == listed


def test_the_readmes_figures_are_on_the_pages_that_own_them():
    def figures(text):
        return re.findall(r"\d+(?:\.\d+)?", text.replace(",", ""))

    table = sections(ROOT / "README.md")["measured"]
    rows = re.findall(r"^\|[^|]*\]\((.*?)(?:#(.*?))?\)[^|]*\|(.*)\|$", table, re.MULTILINE)
    assert len(rows) == table.count("\n|") - 2 > 0
    for path, anchor, result in rows:
        owned = figures(sections(ROOT / path)[anchor] if anchor else (ROOT / path).read_text())
        for figure in figures(result):
            digits = len(figure.partition(".")[2])
            assert figure in [f"{float(each):.{digits}f}" for each in owned], (path, figure)


def test_the_tutorial_and_the_guides_read_in_under_an_hour():
    pages = [ROOT / "docs/tutorial.md", *(ROOT / "docs/guides").iterdir()]

    assert sum(len(page.read_text().split()) for page in pages) / 200 < 60  # words a minute
