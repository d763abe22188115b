"""KServe's own samples through `tandem import`: `make test-kserve`."""

import os
from collections import Counter
from pathlib import Path

import pytest

from tandem.cli.files import documents
from tandem.importing import convert
from tandem.importing.draft import CannotImport
from tandem.validate.check import check

pytestmark = pytest.mark.skipif(
    not os.environ.get("KSERVE"), reason="set KSERVE to a checkout of kserve/kserve"
)


def test_every_llm_inference_service_is_imported_and_no_sample_crashes():
    counts = Counter()
    for each in documents.read([f"{Path(os.environ['KSERVE'])}/docs/samples"], recursive=True):
        source = getattr(each, "value", None)
        if isinstance(source, dict) and source.get("kind") in ("LLMInferenceService", "InferenceService"):
            try:
                imported = convert.from_object(source)
                outcome = "imported" if imported else "not KServe's"
                assert not (imported and check(imported.manifest).errors), each.file
            except CannotImport as error:
                outcome = str(error)
            counts[source["kind"], outcome] += 1
    print(
        "", *(f"{count:4} {kind}: {outcome}" for (kind, outcome), count in sorted(counts.items())), sep="\n"
    )

    assert [outcome for kind, outcome in counts if kind == "LLMInferenceService"] == ["imported"]
