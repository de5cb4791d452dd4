import json
from dataclasses import replace

import pytest

from shardloader.schema import Encoding, Field

VOLUME = Field("int16", (1, 8, 8, 8), (1, 8, 8, 8))
CHUNKED_MASK = replace(
    VOLUME, role="mask", encoding=Encoding("chunks", "zstd"), channels=("a",), classes={2: "liver"}
)


@pytest.mark.parametrize("field", [VOLUME, CHUNKED_MASK, Field("string", role="other")])
def test_a_field_survives_json(field):
    assert Field.from_json(json.loads(json.dumps(field.to_json()))) == field


def test_merging_keeps_the_first_ones_meaning_and_any_encoding():
    assert CHUNKED_MASK.merge(VOLUME) == CHUNKED_MASK
    assert VOLUME.merge(CHUNKED_MASK) == CHUNKED_MASK.unsettled


def test_an_encoding_changes_what_is_stored_and_a_role_does_not():
    assert VOLUME.stored_like(replace(VOLUME, role="image"))
    assert not VOLUME.stored_like(CHUNKED_MASK)


@pytest.mark.parametrize("change", [{"codec": None}, {"encoding": "raw"}, {"max_shape": [1] * 4}])
def test_an_entry_that_contradicts_itself_is_refused(change):
    with pytest.raises(ValueError, match="a field"):
        Field.from_json(CHUNKED_MASK.to_json() | change)
