from vlarmor.data.pairs import make_sample_key


def test_make_sample_key_is_distinct_and_has_no_separators():
    names = "a.b.jpg", "a b.jpg", "x/a.jpg", "y/a.jpg", "x/a.png", "下載.jpg", "上載.jpg"
    keys = [make_sample_key(name) for name in names]
    assert len(set(keys)) == 7 and not any(character in key for key in keys for character in "./ ")
