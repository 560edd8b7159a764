import pytest
from spellchecker import SpellChecker

from vlarmor.attacks.text.synonyms import SynonymLexicon
from vlarmor.data.word_spans import diff_words
from vlarmor.runtime.errors import VlarmorError
from vlarmor.workflow import generate, harden

ENGLISH = SynonymLexicon("english")


def list_synonyms(caption, word, lexicon=ENGLISH):
    start = caption.index(word)
    return lexicon([(caption, (start, start + len(word)))])[0]


def write_lexicon(directory, content):
    (path := directory / "synonyms.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


@pytest.mark.parametrize(
    ("caption", "word", "expected"),
    [
        ("Children play", "Children", ["Kids"]),
        ("a dog jumping high", "jumping", ["leaping"]),
        ("a dog clears the jump", "jump", []),
        ("girls jump rope", "jump", []),
        ("a baby sleeps", "baby", []),
        ("the baby sleeps", "baby", ["infant"]),
        ("a huge wave", "huge", ["gigantic", "massive"]),
        ("a big-eyed cat", "big", []),
        ("a parking lot", "lot", []),
    ],
)
def test_english_lexicon_keeps_inflection_part_of_speech_and_article(caption, word, expected):
    assert list_synonyms(caption, word) == expected


def test_english_lexicon_proposes_only_dictionary_words():
    words = {synonym for synonyms in ENGLISH._synonyms.values() for synonym in synonyms}
    assert len(SpellChecker().unknown(words)) < 0.06 * len(words)  # The dictionary lacks British spellings.


def test_user_file_in_solr_format_reads_with_bom_and_crlf_and_counts_phrases(tmp_path, capsys):
    content = "\ufeff# Catalog\r\nCouch , sofa,  # furniture\r\n\r\ntee => shirt, t shirt\r\n! couch potato\r\n"
    lexicon = SynonymLexicon(write_lexicon(tmp_path, content))
    cases = ("a couch", "couch"), ("a sofa", "sofa"), ("a tee", "tee"), ("a shirt", "shirt"), ("couch potato", "couch")
    assert [list_synonyms(*case, lexicon) for case in cases] == [["sofa"], ["couch"], ["shirt"], [], []]
    assert "1 pairs are skipped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a, b\ncouch\tsofa", "synonyms.txt, line 2: expected"),
        ("a => b => c", "line 1: expected"),
        ("run/runs, sprint", "same number of inflected forms"),
        (", ".join(f"w{index}" for index in range(200)), "more than 10,000 pairs"),
        ("# empty", "has no pair"),
        (b"caf\xe9, bar", "synonyms.txt: 'utf-8' codec"),
    ],
)
def test_invalid_lexicon_names_file_and_cause(tmp_path, content, message):
    with pytest.raises(VlarmorError, match=message):
        SynonymLexicon(write_lexicon(tmp_path, content))


def test_generate_substitutes_only_synonyms_and_detects_changed_lexicon(clip, pool, tmp_path):
    path = write_lexicon(tmp_path, "star => sun\nred => blue")
    attack = {"name": "bert-attack", "masked_lm": "missing/model", "meaning": {"synonyms": path}}
    shards = generate(clip, pool.take_first(8), tmp_path / "shards", attack)
    captions = [pair for sample in shards for pair in zip(sample.captions, sample.adversarial_captions, strict=True)]
    assert {edit[1:] for pair in captions for edit in diff_words(*pair)} == {("star", "sun"), ("red", "blue")}
    write_lexicon(tmp_path, "star => moon")
    with pytest.raises(VlarmorError, match="synonyms was"):
        generate(clip, pool.take_first(8), tmp_path / "shards", attack)
    with pytest.raises(VlarmorError, match=r"train\.synonyms"):
        harden(clip, shards, tmp_path / "model", {"epochs": 1, "refresh_captions": 1})
    assert harden(clip, shards, tmp_path / "stored-edits", {"epochs": 1})
    assert harden(clip, shards, tmp_path / "model", {"epochs": 1, "synonyms": path, "refresh_captions": 1})
