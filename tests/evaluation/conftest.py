import numpy as np
import pytest
from scipy.special import softmax

from mtlcc_keras.runs.history import write_history
from mtlcc_keras.runs.run import Run
from tests.helpers.small_runs import make_run_info


@pytest.fixture
def make_stub_run(tmp_path):
    """Return a factory for runs whose predictor is `compute_logits(batch)`. Padding-only examples are unobserved."""

    def make_run(name, compute_logits, **fields):
        def predict(batch):
            logits = compute_logits(batch).astype(np.float32)
            observed = np.broadcast_to((batch["dates"] > 0).any(axis=1), logits.shape[-2::-1]).T
            return {"logits": logits, "observed": observed, "probabilities": softmax(logits, axis=-1)}

        (tmp_path / name).mkdir()
        write_history([], tmp_path / name)
        run = Run(tmp_path / name, make_run_info(**{"kind": "parcels"} | fields))
        run.predictor = predict
        return run

    return make_run
