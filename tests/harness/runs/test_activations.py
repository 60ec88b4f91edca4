import numpy as np
import pytest
from hypothesis import given, strategies as st

from agents.errors import UserError
from harness.runs.activations import Activations


@given(st.sets(st.integers(0, 9)), st.lists(st.integers(0, 9), max_size=4))
def test_a_token_gets_its_own_vector_or_none(captured, wanted):
    indices = np.array(sorted(captured), np.int64)
    activations = Activations(indices, {3: indices[:, None].astype(np.float16)})
    if captured >= set(wanted):
        assert activations.at(3, wanted)[:, 0].tolist() == wanted
    else:
        with pytest.raises(UserError, match="does not match its trace"):
            activations.at(3, wanted)
