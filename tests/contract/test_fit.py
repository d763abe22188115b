"""The fit calculation against what an engine moves."""

from tandem.fit.survey import Survey
from tests.contract.engines import BLOCK_SIZE
from tests.contract.protocol import COMPLETIONS, hand_over
from tests.support import models
from tests.support.rendering import service


def test_a_handoff_moves_the_bytes_a_token_that_fit_predicts(prefill, decode, tmp_path):
    subject = service(model={"uri": "hf://org/model", "dtype": "float32"})
    (fit,), _ = Survey(model_dir=models.write(tmp_path, models.SMOLLM2)).of(subject)
    body = {"prompt": list(range(7000, 7000 + BLOCK_SIZE + 20)), "max_tokens": 1}
    before = decode.metric("nixl_bytes_transferred_sum")

    decode.post(COMPLETIONS, body | hand_over(prefill, COMPLETIONS, body)).raise_for_status()

    assert decode.metric("nixl_bytes_transferred_sum") - before == 2 * BLOCK_SIZE * fit.token
