"""The letter case of a substitute."""


def match_letter_case(substitute: str, word: str) -> str:
    """Return `substitute` in upper case, capitalized or in lower case, like `word`."""
    if word.isupper() and len(word) > 1:
        return substitute.upper()
    return substitute.capitalize() if word[0].isupper() else substitute.lower()
