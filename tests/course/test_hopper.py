"""The timelines of the Hopper stages account for every call in their source."""

import pytest

pytest.importorskip("cutlass")

from course import hopper
from course.schedule import Call


@pytest.mark.parametrize("name", ["softmax.renamed_step", "shared.renamed_channel.wait"])
def test_an_unknown_call_is_an_error(name):
    with pytest.raises(LookupError, match=name):
        hopper.Translator("sm90_fwd_overlap", 0, 1).steps([Call(name, (0,))])
