"""JAX trees that differ from the one that was saved."""

import numpy as np
import pytest

import checkpoint_io as cio

jnp = pytest.importorskip("jax.numpy")


def test_an_nnx_model_that_has_lost_a_layer_is_refused(prefix):
    nnx = pytest.importorskip("flax.nnx")

    class Layer(nnx.Module):
        def __init__(self, value):
            self.w = nnx.Param(np.full(2, value))

    class Counter(nnx.Module):
        def __init__(self):
            self.calls = nnx.Variable(np.zeros(1))

    def state(*values, only=...):
        return nnx.state(nnx.Sequential(*map(Layer, values), Counter()), only)

    cio.save(prefix, state(1, 2, 3))
    shorter = state(0, 0, only=nnx.Param)
    with pytest.raises(cio.MismatchError, match="layers/2/w: saved in a longer list of layers"):
        cio.load(prefix, shorter)
    first = cio.load(prefix, shorter, rules=cio.RestoreRules(exclude="layers/2/*"))
    whole = cio.load(prefix, state(0, 0, 0, only=nnx.Param))
    for loaded, values in ((first, [1, 2]), (whole, [1, 2, 3])):
        assert [layer["w"][0] for layer in loaded["layers"].values()] == values


def test_a_weak_scalar_rounds_but_does_not_overflow(prefix):
    cio.save(prefix, {"rate": 0.1, "best": np.inf, "huge": 1e300})
    weak = jnp.asarray(0.0)
    assert cio.load(prefix, {"rate": weak, "best": weak}) == {"rate": 0.1, "best": np.inf}
    with pytest.raises(cio.MismatchError, match="float32 cannot hold 1e"):
        cio.load(prefix, {"huge": weak})


@pytest.mark.parametrize("empty", [None, {}, [None], ()])
def test_a_resume_refuses_to_drop_stored_leaves(tmp_path, empty):
    manager = cio.TreeManager(tmp_path, 1, durable=False)
    prefix = manager.save(1, {"w": np.ones(2), "ema": {"w": np.ones(2)}})
    like = {"w": np.zeros(2), "ema": empty}
    with pytest.raises(cio.MismatchError, match=r"ema/w: saved, but .*exclude="):
        manager.restore(like)
    for state in (
        manager.restore(like, rules=cio.RestoreRules(exclude="ema")),
        manager.restore(like, rules=cio.RestoreRules(skip_mismatch=True)),
        cio.load(prefix, like),
    ):
        assert state["w"].all() and state["ema"] == empty


@pytest.mark.parametrize("rules", [{"exclude": "head"}, {"skip_mismatch": True}])
@pytest.mark.parametrize("leaf", [np.ones(5), jnp.ones(5), len, object(), [1, 2], "text"])
def test_a_skipped_leaf_keeps_its_value(prefix, rules, leaf):
    cio.save(prefix, {"body": np.ones(2)})
    like = {"body": np.zeros(2), "head": {"w": leaf}}
    loaded = cio.load(prefix, like, rules=cio.RestoreRules(**rules))
    assert loaded["body"].all() and loaded["head"]["w"] is leaf


def test_a_python_number_restores_into_a_scalar_array(prefix):
    cio.save(prefix, {"rate": 0.125, "step": 7, "decay": 0})
    like = {"rate": jnp.zeros((), "float32"), "step": np.zeros((), "int32"), "decay": np.float32(1)}
    loaded = cio.load(prefix, like)
    assert loaded == {"rate": 0.125, "step": 7, "decay": 0}
    assert [v.dtype for v in loaded.values()] == [like[key].dtype for key in loaded]
    with pytest.raises(cio.MismatchError, match="saved as float64, but wanted as int32"):
        cio.load(prefix, {"rate": like["step"]})
