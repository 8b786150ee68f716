"""The layout of the callback's stored JSON, on which earlier releases rely."""

import json
import types

from checkpoint_io.fit.progress import Fit, Input, Progress
from checkpoint_io.fit.training_state import values_to_save


def test_version_2_is_written_with_two_fields_beside_the_progress():
    loop = types.SimpleNamespace(callbacks=[], input=Input)
    progress = Progress(epoch=1, step=4, history=[[4, 1]], drawn=4)
    fit = Fit([1, 2], [[4, 1]], [0], {"loss": [float("nan")]})
    text = values_to_save(progress, loop, [fit], None, {})["_TRAINING_STATE"].item().decode()
    assert text == json.dumps(
        {
            "version": 2,
            "drawn": 4,
            "recounted": False,
            "progress": {
                "epoch": 1,
                "calls": 0,
                "batches": 0,
                "step": 4,
                "history": [[4, 1]],
                "iterator_epoch": 0,
                "stopped": False,
                "logs": {},
            },
            "input": {
                "batch_size": None,
                "examples": None,
                "batches": None,
                "steps_per_epoch": None,
                "steps_per_call": 1,
                "in_order": False,
            },
            "fits": [{"call": [1, 2], "history": [[4, 1]], "epochs": [0], "logs": fit.logs}],
            "callbacks": {},
            "own": {},
        }
    )
