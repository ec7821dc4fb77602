import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ulprit


@pytest.mark.parametrize(("shape", "lost"), [((4096,), 512), ((512, 64), 4)])
def test_the_bits_of_a_widened_sum_excuse_no_lost_terms(shape, lost):
    x = jnp.asarray(np.random.default_rng(1).standard_normal(shape), jnp.bfloat16)
    got = x[:-lost].astype(jnp.float32).sum(0).astype(jnp.bfloat16).astype(jnp.float32)
    with pytest.raises(AssertionError):
        ulprit.assert_correct(got, lambda x: jax.lax.reduce_sum(x, (0,)).astype(jnp.float32), (x,))
