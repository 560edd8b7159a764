"""Property-based tests of the text readers."""

import csv
import io
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from vlarmor.runtime.errors import VlarmorError

property_settings = settings(derandomize=True, deadline=None, max_examples=100, database=None)
caption_texts = st.text("ab é猫,;|\t\"'\n\\\u2028", min_size=1, max_size=12).map(str.strip).filter(bool)
data_sets = st.dictionaries(
    st.sampled_from(["a.jpg", "a.png", "x/a.jpg", "b c.1.jpg", "猫.jpg"]),
    st.lists(caption_texts, min_size=1, max_size=3),
    min_size=1,
)


@property_settings
@given(data_sets, st.sampled_from(",;|\t"), st.sampled_from([None, json.dumps, repr]), st.booleans())
def test_csv_round_trip_preserves_pairs(get_captions_by_name, read_annotations, data, delimiter, serialize, reverse):
    rows = [(name, cell) for name, texts in data.items() for cell in ([serialize(texts)] if serialize else texts)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        row[::-1] if reverse else row for row in [("image", "caption"), *rows]
    )
    assert get_captions_by_name(read_annotations(text.getvalue())) == data


@property_settings
@given(data_sets)
def test_json_lines_round_trip_preserves_pairs(get_captions_by_name, read_annotations, data):
    rows = (json.dumps({"image": name, "text": texts}, ensure_ascii=False) for name, texts in data.items())
    assert get_captions_by_name(read_annotations("\n".join(rows))) == data


json_values = st.recursive(
    st.sampled_from([None, 1, "", "a.jpg", "A cat"]),
    lambda children: (
        st.lists(children, max_size=3)
        | st.dictionaries(
            st.sampled_from(["image", "caption", "images", "annotations", "id", "raw", "a.jpg"]), children
        )
    ),
    max_leaves=10,
)
text_fragments = st.sampled_from(["image,caption\n", "a.jpg", "#0", *",;\t\n\"'[]{ \0x"])


@property_settings
@given(json_values.map(json.dumps) | st.lists(text_fragments).map("".join))
def test_read_pairs_returns_valid_pairs_or_error_with_file_name(read_annotations, content):
    try:
        pairs = read_annotations(content)
    except VlarmorError as error:
        assert "notes" in str(error)
    else:
        assert all(pairs.get_captions(index) for index in range(len(pairs)))
